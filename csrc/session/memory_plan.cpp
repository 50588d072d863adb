#include "session/memory_plan.h"

#include "base/host.h"
#include "cuda/host/backend.h"
#include "media/mel.h"
#include "session/context.h"
#include "session/hearing.h"
#include "session/speaker.h"
#include "session/stages.h"

namespace omni {
namespace {

// Left to the driver, for graphs and streams.
constexpr size_t kDriverBytes = 128 << 20;
constexpr int kUsualVoiceTokens = 150;
constexpr int kLongestSpeechPass = 256;

// Takes each perceiving network through its largest pass.
void rehearse_perception(const Model& model) {
  if (const VisionEncoder* vision = model.networks().vision.get()) {
    model.with_stream(Stage::kVision, [&](Stream& s) {
      // A view has about the area of the tower's square, and rounding its sides adds to that.
      const auto [side, patch, slices] = vision->slice_rule();
      const Size grid = {side / patch * 17 / 16, side / patch};
      vision->encode(s, s.scratch(grid.width * grid.height, 3 * patch * patch), grid);
    });
  }
  if (const AudioEncoder* audio = model.networks().audio.get()) {
    model.with_stream(Stage::kAudio, [&](Stream& s) {
      const int frames = 2 * audio->max_rows();
      audio->encode_piece(s, std::vector<float>(frames * kMelBins), frames, true);
    });
  }
}

void rehearse_speech(const Model& model, const Flow::Voice& voice) {
  const SpeechDecoder& tts = model.tts();
  Arena arena(model.backend(Stage::kTts));
  SpeechDecoder::State state = tts.make_state(arena);
  model.with_stream(Stage::kTts, [&](Stream& s) {
    tts.feed(s, state, tts.embed_codes(s, Tokens(std::min(kLongestSpeechPass, tts.capacity()))));
  });
  const int sizes[] = {Flow::kWindowTokens, Flow::kWindowTokens};
  vocode_windows(model, Tokens(2 * Flow::kWindowTokens), sizes, voice, 0);
}

std::shared_ptr<const Flow::Voice> usual_voice(const Model& model) {
  if (model.has_prompt_cache()) return model.prepare({}, {});
  const std::vector<float> mel(2 * kUsualVoiceTokens * model.flow().mel_bins());
  return model.prepare(VoicePrompt{Tokens(kUsualVoiceTokens), mel}, {});
}

MemoryPlan rehearse(const Device& device, const ModelOptions& options, int rows,
                    const StopRequest& stop) {
  const Model model(device.stand_in(), options, stop);
  const Networks& networks = model.networks();
  const auto& held = model.device().gpu()->card().counters.held_bytes;
  MemoryPlan plan = {.compaction = options.compaction};

  size_t before = held;
  const auto voice = networks.tts ? usual_voice(model) : nullptr;
  plan.voice = held - before;

  before = held;
  Context context(model);
  if (networks.decoder) context.reserve(rows);
  plan.row = context.cache().layout.bytes(1);
  Arena hearing(model.backend(Stage::kAudio));
  Hearing::make_cache(model, hearing);
  std::deque<Event> events;
  const auto speaker = voice ? std::make_unique<Speaker>(model, voice, 0, events) : nullptr;
  plan.session = held - before;

  rehearse_perception(model);
  if (voice) rehearse_speech(model, *voice);
  if (networks.decoder) {
    // Several passes' worth, so that the longest is among them.
    for (int row = 0; row < std::min(rows, 1024); ++row) context.push(0);
    run_steps(model, context.flush({.logits = true, .hidden_rows = context.length()}));
  }

  plan.lanes.resize(model.lane_count());
  for (size_t index = 0; index < kStageNames.size(); ++index) {
    const auto stage = static_cast<Stage>(index);
    if (!device.is_on_gpu(stage)) continue;
    MemoryPlan::LaneBytes& lane = plan.lanes[model.lane(stage)];
    lane.weights = model.weight_bytes(stage);
    model.with_stream(stage, [&](Stream& s) { lane.scratch = s.scratch().peak_bytes(); });
  }
  for (const MemoryPlan::LaneBytes& lane : plan.lanes) {
    plan.weights += cuda::footprint(lane.weights);
    plan.working += cuda::footprint(lane.scratch);
  }
  return plan;
}

// The options that are still to be had, the cheapest in speed and accuracy first.
std::string cures(const Device& device, const ModelOptions& options, bool for_session) {
  std::string list = "close other programs";
  if (device.precision() == Precision::kExact) list += ", use precision=\"fast\"";
  if (for_session && !options.eight_bit_cache) list += ", use cache=\"8-bit\"";
  list += for_session ? ", ask for a smaller context" : ", use a smaller quantization";
  list +=
      ", leave out vision, audio or speech, or keep a part on the CPU, as in "
      "device=\"cuda,vision=cpu\"";
  const bool turns_to_cpu = device.is_automatic() && !for_session;
  return turns_to_cpu ? list : list + "; device=\"cpu\" needs none of the card";
}

}  // namespace

MemoryPlan plan_memory(const Device& device, const ModelOptions& options, size_t room, int context,
                       const StopRequest& stop) {
  OMNI_REQUIRE(device.gpu(), kDevice, "the device is not a GPU; use cuda or cuda:N");
  MemoryPlan plan = rehearse(device, options, context, stop);
  ModelOptions tried = options;
  for (const Compaction more : {Compaction::kTowers, Compaction::kTowersAndFlow}) {
    if (plan.total() <= room || device.precision() == Precision::kExact) break;
    tried.compaction = more;
    const MemoryPlan other = rehearse(device, tried, context, stop);
    if (other.weights < plan.weights) plan = other;
  }
  return plan;
}

CardFit fit_on_card(const Device& device, const ModelOptions& options, const StopRequest& stop) {
  const size_t free = device.gpu()->free_bytes(), room = free - std::min(free, kDriverBytes);
  const MemoryPlan plan = plan_memory(device, options, room, kCallContext, stop);
  const size_t model = plan.weights + plan.working + kDriverBytes;
  CardFit fit = {plan, model <= free,
                 plan.total() + plan.row * (kLongContext - kCallContext) <= room};

  const std::string is_free =
      join_text(format_bytes(free), " is free on ", device.gpu()->description());
  if (!fit.holds_model) {
    fit.notice = join_text("the model needs ", format_bytes(model), " of memory and a call ",
                           format_bytes(plan.voice + plan.session), " more, but ", is_free, "; ",
                           cures(device, options, false));
  } else if (plan.total() > room) {
    fit.notice = join_text("the model and a call of ", kCallContext, " rows need ",
                           format_bytes(plan.total() + kDriverBytes), " of memory, but ", is_free,
                           "; ", cures(device, options, true));
  } else {
    std::string savings;
    if (plan.compaction != Compaction::kNone) {
      savings = join_text("the vision and audio towers",
                          plan.compaction == Compaction::kTowers ? "" : " and the flow",
                          " get 8-bit weights, ");
    }
    if (!fit.holds_long_session)
      savings +=
          join_text(savings.empty() ? "" : "and ", "contexts default to ", kCallContext, " rows, ");
    if (!savings.empty()) fit.notice = join_text(savings, "since only ", is_free);
  }
  return fit;
}

}  // namespace omni
