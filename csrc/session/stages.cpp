#include "session/stages.h"

#include "session/prompt.h"

namespace omni {
namespace {

constexpr int kUtteranceSteps = 10;
constexpr size_t kMaxUtteranceTokens = 120 * 25;

}  // namespace

void run_steps(const Model& model, Steps steps) {
  Waiting waiting;
  steps.start(waiting);
  for (waiting.resume(); !steps.done(); waiting.resume()) model.run(*waiting.work);
  if (steps.failure()) std::rethrow_exception(steps.failure());
}

std::vector<float> encode_rows(const Model& model, std::span<const Row> rows, int width,
                               const StopRequest& stop) {
  std::vector<float> values;
  for (const Row& row : rows) {
    if (!row.source->rows) model.run(*row.source, stop);
    const auto first = row.source->rows->begin() + int64_t{row.index} * width;
    values.insert(values.end(), first, first + width);
  }
  return values;
}

std::vector<float> encode_image(const Model& model, const ImagePart& image,
                                const StopRequest& stop) {
  const Sight sight = model.sight();
  const SlicePlan plan = plan_image(sight, image, sight.rule.max_slices);
  return encode_rows(model, image_rows(sight, image, plan), model.vision().output_width(), stop);
}

std::vector<float> encode_audio(const Model& model, const AudioPart& audio,
                                const StopRequest& stop) {
  const int width = model.audio().output_width();
  return encode_rows(model, clip_rows(std::vector<Part>{audio}, {}), width, stop);
}

std::vector<float> vocode_windows(const Model& model, const Tokens& tokens,
                                  std::span<const int> sizes, const Flow::Voice& voice,
                                  uint32_t seed, const StopRequest& stop) {
  Arena arena(model.backend(Stage::kFlow));
  Flow::State flow = model.flow().make_state(arena, voice.prompt_tokens, voice.steps());
  Vocoder::State vocoder;
  std::vector<float> samples;
  auto start = tokens.begin();
  for (const int& size : sizes) {
    OMNI_CHECK(size >= 0 && size <= tokens.end() - start,
               "the windows need more tokens than there are");
    MakeMel mel(voice, flow);
    mel.tokens.assign(start, start + size);
    mel.first = &size == &sizes.front();
    mel.final = &size == &sizes.back();
    mel.seed = seed;
    model.run(mel, stop);
    MakeWave wave(mel, vocoder);
    model.run(wave, stop);
    samples.insert(samples.end(), wave.samples.begin(), wave.samples.end());
    if (!mel.final) start += size - Conformer::kLookAhead;
  }
  return samples;
}

std::vector<float> vocode(const Model& model, const Tokens& tokens,
                          const std::optional<VoicePrompt>& prompt, uint32_t seed,
                          std::optional<int> steps, const StopRequest& stop) {
  model.flow().check(tokens);
  if (tokens.empty()) return {};
  if (!prompt && model.has_prompt_cache()) {
    std::vector<int> sizes;
    int left = tokens.size();
    for (; left >= Flow::kWindowTokens; left -= Flow::kWindowTokens - Conformer::kLookAhead)
      sizes.push_back(Flow::kWindowTokens);
    sizes.push_back(left);
    return vocode_windows(model, tokens, sizes, *model.prepare(prompt, steps, stop), seed, stop);
  }

  OMNI_CHECK(tokens.size() <= kMaxUtteranceTokens, "an utterance of ", tokens.size(),
             " speech tokens is too long; cut it into parts of at most ", kMaxUtteranceTokens);
  std::vector<float> samples;
  model.with_stream(
      Stage::kFlow,
      [&](Stream& s) {
        const std::vector<float> mel = s.download(model.flow().utterance(
            s, prompt.value_or(VoicePrompt()), steps.value_or(kUtteranceSteps), tokens, seed));
        Vocoder::State state;
        model.networks().vocoder->window(s, state, mel, true, seed, samples);
      },
      stop);
  return samples;
}

}  // namespace omni
