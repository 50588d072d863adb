// The parts that need no network: text, pictures, mel features, the samplers and a GPU's counters.
#include "probe.h"

#include "cpu/profiler.h"
#include "cuda/host/backend.h"
#include "loader/memory_plan.h"
#include "media/mel.h"
#include "ops/reference.h"
#include "sampling/sampler.h"
#include "session/session.h"
#include "text/unicode.h"
#include "text/utf8.h"

namespace omni::bindings {
namespace {

using namespace py::literals;

void bind_text_parts(py::module_& module) {
  extend<Tokenizer>()
      .def("token_bytes", [](const Tokenizer& self,
                             Token token) { return py::bytes(std::string(self.bytes(token))); })
      .def("find", &Tokenizer::find)
      .def("is_added", &Tokenizer::is_added);
  py::class_<Utf8Stream>(module, "Utf8Stream")
      .def(py::init())
      .def("push", &Utf8Stream::push)
      .def("finish", &Utf8Stream::finish);

  module.def("is_valid_utf8", &is_valid_utf8);
  module.def("count_code_points", &count_code_points);
  module.def("to_nfc", [](std::string_view text) { return to_utf8(to_nfc(to_code_points(text))); });
  module.def("reading_passages", &reading_passages);
  py::class_<StopStrings>(module, "StopStrings")
      .def(py::init<std::vector<std::string>>())
      .def("push", &StopStrings::push)
      .def("finish", &StopStrings::finish)
      .def_property_readonly("has_matched", &StopStrings::has_matched);
}

void bind_media_parts(py::module_& module) {
  module.def("flatten_patches", [](const Array<uint8_t>& pixels, int patch) {
    const Picture view = {{int(pixels.shape(1)), int(pixels.shape(0))}, to_vector(pixels)};
    std::vector<float> patches(patch_values(view.size, patch));
    flatten_patches(view, patch, patches);
    return to_array(patches, py::ssize_t{3} * patch * patch);
  });
  module.def("position_bucket", &position_bucket);
  module.def("offline_mel", [](const Array<float>& samples) {
    return to_array(offline_mel(to_span(samples)), kMelBins);
  });

  py::class_<MelStream>(module, "MelStream")
      .def(py::init<int>(), "extra_frames"_a = 0)
      .def("push",
           [](MelStream& self, const Array<float>& samples) {
             return to_array(self.push(to_span(samples)), kMelBins);
           })
      .def("__copy__", [](const MelStream& self) { return self; })
      .def_property_readonly("chunk_count", &MelStream::chunk_count)
      .def_property_readonly("buffered_samples", &MelStream::buffered_samples);
}

// The chance of <|chunk_eos|> in duplex's first draw, and the candidates of the final one.
std::pair<double, std::map<Token, double>> text_candidates(const Runtime& runtime, Mode mode,
                                                           const Sampling& sampling,
                                                           std::vector<float> logits,
                                                           const Tokens& history, bool spoken) {
  const SamplingParams params(mode, sampling);
  const SpecialTokens& special = runtime.model().special_tokens();
  const double early = early_end_probability(logits, special.chunk_eos, params.temperature);
  TextRandom random;
  Draw draw = {logits, history, random};
  for (const LogitsProcessor& process : logits_processors(mode, params, special, spoken)) {
    process(draw);
    if (draw.decided == special.listen) return {early, {{special.listen, 1}}};
  }
  std::map<Token, double> chances;
  for (const auto [token, chance] : candidates(logits, params)) chances[token] = chance;
  return {early, chances};
}

void bind_samplers(py::module_& module) {
  module.def("bad_tokens",
             [](const Runtime& runtime) { return runtime.model().special_tokens().bad; });
  module.def("waiting_steps",
             [](const Runtime& runtime) { return runtime.executor().waiting_steps(); });
  module.def("text_candidates", &text_candidates);
  module.def("waiting_steps",
             [](const Runtime& runtime) { return runtime.executor().waiting_steps(); });
  module.def("sampling_values", [](Sampling sampling) {
    std::map<std::string_view, double> values;
    sampling.for_each([&](std::string_view name, const auto& value) {
      if (value) values[name] = static_cast<double>(*value);
    });
    return values;
  });
  // The logits that the rules leave, and the token that the model's backend picks.
  module.def("speech_draw", [](Runtime& runtime, std::vector<float> logits, const Tokens& history,
                               bool filtered, bool end_barred, int draw, uint32_t seed) {
    SpeechDraws draws = {RandomStream::named("tts.sample", seed), 0.8f, filtered, draw,
                         end_barred ? draw + 1 : 0};
    for (const Token token : history)
      draws.history[draws.history_length++ % SpeechDraws::kHistory] = token;
    SpeechDraws after;
    runtime.executor().run(Stage::kTts, [&](Stream& s) {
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

void bind_gpu_parts(py::module_& module) {
  module.def("gpu_counters", [](const Runtime& runtime) -> std::map<std::string, int64_t> {
    const cuda::Gpu* gpu = runtime.model().device().gpu();
    OMNI_CHECK(gpu, "the model is not on a GPU");
    const cuda::Counters& counts = gpu->card().counters;
    return {{"held_bytes", counts.held_bytes.load()},
            {"allocations", counts.allocations},
            {"captures", counts.captures},
            {"new_steps", counts.new_steps},
            {"waits", counts.waits},
            {"overlapped_waits", counts.overlapped_waits},
            {"single_launches", counts.single_launches},
            {"replayed_launches", counts.replayed_launches}};
  });
  // As on a GPU that is short, with the towers and the flow in 8 bits.
  module.def("load_compact", [](std::shared_ptr<Device> device, const std::string& folder,
                                const std::string& decoder, bool vision, bool audio, bool speech) {
    const ModelOptions options = {
        folder, decoder, vision, audio, speech, false, Compaction::kTowersAndFlow};
    return std::make_shared<Runtime>(load_model(device, options));
  });
}

}  // namespace

void bind_probe(py::module_ module) {
  // For an allocator that wants to know who is calling.
  module.attr("STAGE_FUNCTION") = reinterpret_cast<uintptr_t>(&cpu::profiler::stage);
  extend<Session>().def_property_readonly("keys",
                                          [](Session& self) { return to_array(self.keys()); });
  bind_text_parts(module);
  bind_media_parts(module);
  bind_samplers(module);
  bind_gpu_parts(module);
  bind_networks(module);
}

}  // namespace omni::bindings
