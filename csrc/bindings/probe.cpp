// The runtime's inner parts, one at a time, for the golden vectors and the benchmark.
#include <pybind11/functional.h>

#include <set>

#include "bindings/bindings.h"
#include "cpu/profiler.h"
#include "gguf/blocks.h"
#include "ops/reference.h"
#include "session/context.h"
#include "session/hearing.h"
#include "session/prompt.h"
#include "session/speaker.h"
#include "session/stages.h"

namespace omni::bindings {
namespace {

using Floats = Array<float>;
using Observer = std::function<std::optional<Floats>(std::string_view, Floats)>;

Floats compute(const Model& model, Stage stage, FunctionRef<Tensor(Stream&)> network) {
  Floats result;
  model.with_stream(stage, [&](Stream& s) {
    const Tensor y = network(s);
    result = to_array(s.download(y), y.columns);
  });
  return result;
}

// `observer` sees each tap among `names`, and may return dense values to put in its place.
void observe(const Model& model, const std::set<std::string, std::less<>>& names,
             const Observer& observer) {
  const auto attach = [&](Stream& s) {
    s.observer = nullptr;
    if (names.empty()) return;
    s.observer = [&s, names, observer](std::string_view name, Tensor x) {
      if (!names.contains(name)) return;
      py::gil_scoped_acquire held;
      const std::optional<Floats> other = observer(name, to_array(s.download(x), x.columns));
      if (other) nn::copy(s, x, s.upload_rows(to_span(*other), x.columns));
    };
  };
  for (size_t stage = 0; stage < kStageNames.size(); ++stage) {
    model.with_stream(static_cast<Stage>(stage), attach);
  }
}

// [layers, keys or values, heads, capacity, head_size]
py::array read_cache(const Model& model, Stage stage, const nn::KvCache& cache) {
  const CacheLayout& layout = cache.layout;
  py::array values(py::dtype(layout.dtype == DType::kF32 ? "float32" : "float16"),
                   std::vector{layout.layers, 2, layout.heads, cache.capacity, layout.head_size});
  model.with_stream(
      stage, [&](Stream& s) { s.read(values.mutable_data(), cache.data, cache.bytes().size()); });
  return values;
}

struct DecoderProbe {
  DecoderProbe(const Model& model, int capacity) : model(model), context(model) {
    context.reserve(capacity);
  }

  // The logits of the last row, and the hidden states of the last `hidden_rows`.
  std::pair<Floats, Floats> feed(std::span<const Row> rows, int hidden_rows) {
    context.push(rows);
    run_steps(model, context.flush({.logits = true, .hidden_rows = hidden_rows}));
    return {to_array(context.logits), to_array(context.hidden, model.decoder().stack.width())};
  }

  const Model& model;
  Context context;
};

struct HearingProbe {
  HearingProbe(const Model& model, int extra_frames)
      : model(model),
        arena(model.backend(Stage::kAudio)),
        hearing{Hearing::make_cache(model, arena), MelStream(extra_frames)} {}

  const Model& model;
  Arena arena;
  Hearing hearing;
};

struct SpeakerProbe {
  SpeakerProbe(const Model& model, const std::optional<VoicePrompt>& prompt,
               const Sampling& sampling, uint32_t seed)
      : model(model),
        sampling(sampling),
        speaker(model, model.prepare(prompt, sampling.flow_steps), seed, events) {}

  std::deque<Event> say(Mode mode, const Tokens& ids, const Floats& hidden, bool last) {
    const Group group = {ids, to_vector(hidden)};
    const Settings settings(mode, sampling);
    if (mode == Mode::kChat) run_steps(model, speaker.read(group, settings));
    if (mode == Mode::kDuplex) run_steps(model, speaker.unit(group, last, settings));
    if (mode == Mode::kStreaming) run_steps(model, speaker.stream(group, last, settings));
    if (mode == Mode::kStreaming && last) run_steps(model, speaker.finish());
    return std::exchange(events, {});
  }

  const Model& model;
  Sampling sampling;
  std::deque<Event> events;
  Speaker speaker;
};

void bind_perception(py::module_& module) {
  module.def("encode_patches",
             [](const Model& model, const Floats& patches, int rows, int columns) {
               OMNI_CHECK(patches.ndim() == 2 && patches.shape(0) == rows * columns,
                          "the patches do not fill the grid");
               return compute(model, Stage::kVision, [&](Stream& s) {
                 return model.vision().encode(s, s.upload_rows(to_span(patches), patches.shape(1)),
                                              {columns, rows});
               });
             });
  module.def("encode_features", [](const Model& model, const Floats& mel, bool chunk_mask) {
    return compute(model, Stage::kAudio, [&](Stream& s) {
      return model.audio().encode_piece(s, to_vector(mel), mel.shape(0), chunk_mask);
    });
  });
  py::class_<HearingProbe>(module, "Hearing")
      .def(py::init<const Model&, int>(), py::keep_alive<1, 2>())
      .def_property_readonly("cached_rows",
                             [](const HearingProbe& self) { return self.hearing.cached_rows; })
      .def("push", [](HearingProbe& self, const Floats& samples) {
        const int width = self.model.audio().output_width();
        return to_array(encode_rows(self.model, self.hearing.push(to_span(samples)), width), width);
      });

  py::class_<DecoderProbe>(module, "Decoder")
      .def(py::init<const Model&, int>(), py::keep_alive<1, 2>())
      .def("feed",
           [](DecoderProbe& self, const Tokens& tokens, int hidden_rows) {
             std::vector<Row> rows;
             for (const Token token : tokens) rows.push_back({token});
             return self.feed(rows, hidden_rows);
           })
      // The messages' contents, end to end and with no template around them.
      .def("feed_contents",
           [](DecoderProbe& self, const std::vector<Message>& messages, bool image_ids,
              bool stream_input) {
             PromptStyle style = {.image_ids = image_ids, .stream_input = stream_input};
             for (const Message& message : messages)
               style.padded_frames = std::max(style.padded_frames, longest_piece(message.parts));
             Prompt prompt(self.model.outline(), style);
             for (const Message& message : messages) prompt.content(message.parts);
             return self.feed(prompt.finish(), 0);
           })
      .def("cut",
           [](DecoderProbe& self, int start, int count) {
             OMNI_CHECK(start >= 0 && count >= 0 && start + count <= self.context.length(),
                        "the cut is outside the context");
             run_steps(self.model, self.context.replace(start, count));
           })
      .def("clear", [](DecoderProbe& self) { self.context.truncate(0); })
      .def("rows", [](const DecoderProbe& self) { return self.context.keys(); })
      .def("cache", [](const DecoderProbe& self) {
        return read_cache(self.model, Stage::kDecode, self.context.cache());
      });
  module.def("logits", [](const Model& model, const Floats& hidden) {
    return compute(model, Stage::kDecode, [&](Stream& s) {
      return model.decoder().logits(s, s.upload_rows(to_span(hidden), hidden.shape(1)));
    });
  });
}

void bind_samplers(py::module_& module) {
  module.def("bad_tokens", [](const Model& model) { return model.markers().bad; });
  // The chance of <|chunk_eos|> in duplex's first draw, and the candidates of the final one.
  module.def("text_candidates", [](const Model& model, Mode mode, const Sampling& sampling,
                                   std::vector<float> logits, const Tokens& history, bool spoken) {
    const Settings settings(mode, sampling);
    const Markers& markers = model.markers();
    const double early = raw_probability(logits, markers.chunk_eos, settings);
    std::map<Token, double> chances;
    if (mode == Mode::kChat) apply_chat_rules(logits, settings, markers, history);
    if (mode == Mode::kStreaming) apply_streaming_rules(logits, settings, markers, history, spoken);
    if (mode == Mode::kDuplex && apply_duplex_rules(logits, settings, markers, history)) {
      chances[markers.listen] = 1;
    } else {
      for (const auto [token, chance] : candidates(logits, settings)) chances[token] = chance;
    }
    return std::pair(early, chances);
  });
  // The logits that the rules leave, and the token that the model's backend picks.
  module.def("speech_draw", [](const Model& model, std::vector<float> logits, const Tokens& history,
                               bool filtered, bool end_barred, int draw, uint32_t seed) {
    SpeechDraws draws = {RandomStream::named("tts.sample", seed), 0.8f, filtered, draw,
                         end_barred ? draw + 1 : 0};
    for (const Token token : history)
      draws.history[draws.history_length++ % SpeechDraws::kHistory] = token;
    SpeechDraws after;
    model.with_stream(Stage::kTts, [&](Stream& s) {
      SpeechDraws* state = s.upload(std::vector{draws}).data();
      s.run(op::SampleSpeech{s.upload_rows(logits, logits.size()), state,
                             s.upload(std::vector<CacheRow>(1)).data()});
      s.read(&after, state, sizeof after);
    });
    reference::apply_speech_rules(logits, draws);
    return std::pair(to_array(logits),
                     after.ended ? static_cast<Token>(logits.size()) - 1 : after.next);
  });
}

void bind_speech(py::module_& module) {
  py::class_<SpeakerProbe>(module, "Speaker")
      .def(py::init<const Model&, const std::optional<VoicePrompt>&, const Sampling&, uint32_t>(),
           py::keep_alive<1, 2>())
      .def("say", &SpeakerProbe::say);
  module.def(
      "vocode_windows", [](const Model& model, const Tokens& tokens, const std::vector<int>& sizes,
                           const std::optional<VoicePrompt>& prompt, uint32_t seed, int steps) {
        model.flow().check(tokens);
        return to_array(vocode_windows(model, tokens, sizes, *model.prepare(prompt, steps), seed));
      });
  module.def("vocode_mel", [](const Model& model, const Floats& mel, uint32_t seed) {
    model.flow();
    Vocoder::State state;
    std::vector<float> samples;
    model.with_stream(Stage::kVocoder, [&](Stream& s) {
      model.networks().vocoder->window(s, state, to_span(mel), true, seed, samples);
    });
    return to_array(samples);
  });
  // inputs: [frames * 2, 320], the branches interleaved.
  module.def("dit_velocity", [](const Model& model, const Floats& inputs, float time) {
    const Dit& dit = model.flow().estimator();
    Arena arena(model.backend(Stage::kFlow));
    return compute(model, Stage::kFlow, [&](Stream& s) {
      const int frames = inputs.shape(0) / Dit::kBranches;
      const Dit::State state = dit.make_state(arena, 1, frames, false);
      const Tensor modulations = dit.modulations(s, arena, {&time, 1});
      return dit.velocity(s, s.upload_rows(to_span(inputs), inputs.shape(1)), modulations, 0, state,
                          s.upload(state.rows(s, 0, frames)).data());
    });
  });
  // Caches and convolution tails: the conformer's two stacks, then the estimator's.
  module.def("voice_state", [](const Model& model, const VoicePrompt& prompt, int steps) {
    const auto voice = model.prepare(prompt, steps);
    const auto& [low, high] = voice->start.encoder.stacks;
    const Dit::State& dit = voice->start.estimator;
    const auto read = [&](Tensor x) {
      return compute(model, Stage::kFlow, [=](Stream&) { return x; });
    };
    return py::make_tuple(read_cache(model, Stage::kFlow, low.cache), read(low.tail),
                          read_cache(model, Stage::kFlow, high.cache), read(high.tail),
                          read_cache(model, Stage::kFlow, dit.caches[0]),
                          read_cache(model, Stage::kFlow, dit.caches[1]), read(dit.tails));
  });
}

}  // namespace

void bind_probe(py::module_ module) {
  module.def("observe", &observe);
  // For an allocator that wants to know who is calling.
  module.attr("STAGE_FUNCTION") = reinterpret_cast<uintptr_t>(&cpu::profiler::stage);
  module.def("dequantize", [](const Array<uint8_t>& bytes, uint32_t type) {
    const DTypeTraits& format = traits(static_cast<DType>(type));
    std::vector<float> values(bytes.size() / format.block_bytes * format.block_values);
    dequantize(format.dtype, std::as_bytes(to_span(bytes)).data(), values);
    return to_array(values);
  });
  bind_perception(module);
  bind_samplers(module);
  bind_speech(module);
}

}  // namespace omni::bindings
