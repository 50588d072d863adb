// What omni_cpp.planning asks of the runtime: its own prompts and sizes, with no weights loaded.
#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "loader/memory_plan.h"
#include "session/options.h"
#include "session/runtime.h"

namespace omni::bindings {
namespace {

using namespace py::literals;

// Text; a picture's width, height and own limit on slices; or a sound's samples. Text comes first,
// since three bytes would also pass for a picture.
using PictureSize = std::tuple<int, int, std::optional<int>>;
using SizedPart = std::variant<std::string, PictureSize, size_t>;

std::vector<Part> to_parts(const std::vector<SizedPart>& sized) {
  std::vector<Part> parts;
  for (const SizedPart& each : sized) {
    if (const auto* text = std::get_if<std::string>(&each)) parts.emplace_back(TextPart{*text});
    if (const auto* count = std::get_if<size_t>(&each))
      parts.emplace_back(AudioPart::of_size(*count));
    if (const auto* picture = std::get_if<PictureSize>(&each)) {
      const auto& [width, height, max_slices] = *picture;
      parts.emplace_back(ImagePart::of_size({width, height}, max_slices));
    }
  }
  return parts;
}

struct Counted {
  int64_t rows = 0;
  std::vector<std::pair<std::string, int>> texts;  // between control tokens, with their rows
  std::vector<Placement> placements;
};

class Layout {
 public:
  Layout(const Tokenizer& tokenizer, int side, int patch, int max_slices, int rows_per_view,
         bool image_ids)
      : special_(tokenizer),
        config_{tokenizer, special_, Sight{{side, patch, max_slices}, rows_per_view, image_ids},
                true} {}

  void set_session(const SessionOptions& options, std::optional<size_t> clip_samples) {
    options_ = options;
    if (clip_samples) options_.voice.clip = AudioPart::of_size(*clip_samples);
  }

  Counted chat(const std::vector<SizedPart>& parts, bool has_video) const {
    const Message message = {.parts = to_parts(parts), .has_video = has_video};
    return count(chat_prompt(config_, options_, {message}, {}, {options_.speak == true}));
  }
  std::vector<Counted> call_head() const {
    return {count(call_prefix(config_, options_)), count(call_suffix(config_, options_, {}))};
  }
  // Of a second in which the model listens.
  Counted unit(const std::vector<SizedPart>& pictures, bool hears) const {
    Counted counted = count(unit_pictures(config_, options_, to_parts(pictures)));
    counted.rows += kUnitControlTokens + hears * kUnitSoundTokens;
    if (hears) counted.placements.push_back({kUnitSoundTokens});
    return counted;
  }

 private:
  Counted count(Prompt prompt) const {
    const std::vector<InputToken> rows = prompt.finish();
    Counted counted = {std::ssize(rows), {}, prompt.placements()};
    bool was_text = false;
    for (const InputToken& row : rows) {
      const bool is_text = !row.media && !config_.tokenizer.is_added(row.key);
      if (is_text && !was_text) counted.texts.emplace_back();
      if (is_text) counted.texts.back().first += config_.tokenizer.bytes(row.key);
      if (is_text) ++counted.texts.back().second;
      was_text = is_text;
    }
    return counted;
  }

  SpecialTokens special_;
  PromptConfig config_;
  SessionOptions options_;
};

// In values, of a model in `fast`, whose caches hold one in every two bytes.
py::dict cache_sizes(const Runtime& runtime) {
  const Model& model = runtime.model();
  const auto flow_token = [&](int steps) {
    return speech_bytes(model, 1, steps).flow - speech_bytes(model, 0, steps).flow;
  };
  return py::dict("cache_row"_a = kv_cache_bytes(model, 1) / 2,
                  "hearing_cache"_a = audio_stream_bytes(model) / 2,
                  "tts_cache"_a = speech_bytes(model, 0, 0).tts / 2,
                  "conformer_token"_a = flow_token(0) / 2,
                  "estimator_token"_a = (flow_token(1) - flow_token(0)) / 2);
}

}  // namespace

void bind_planning(py::module_ module) {
  module.attr("CONTEXTS") = py::dict("chat"_a = kLongContext, "duplex"_a = kCallContext);
  module.attr("UNIT_RESERVE") = SamplingParams(Mode::kDuplex, {}).max_unit_tokens;
  module.attr("FLOW_STEPS") = Flow::kDefaultSteps;
  module.def("flow_cache_tokens", &Flow::cache_tokens);

  py::class_<Placement>(module, "Placement")
      .def_readonly("rows", &Placement::tokens)
      .def_readonly("slices", &Placement::slices);
  py::class_<Counted>(module, "Counted")
      .def_readonly("rows", &Counted::rows)
      .def_readonly("texts", &Counted::texts)
      .def_readonly("placements", &Counted::placements);
  py::class_<Layout>(module, "Layout")
      .def(py::init<const Tokenizer&, int, int, int, int, bool>(), py::keep_alive<1, 2>(),
           "tokenizer"_a, "side"_a, "patch"_a, "max_slices"_a, "rows_per_view"_a, "image_ids"_a)
      .def("set_session", &Layout::set_session)
      .def("chat", &Layout::chat)
      .def("call_head", &Layout::call_head)
      .def("unit", &Layout::unit);

  module.def("rehearse",
             [](const std::string& folder, const std::string& decoder, bool exact, bool speech) {
               const WithoutGil others_run;
               return std::make_shared<Runtime>(std::make_shared<Model>(
                   Device::stand_in("cpu", exact ? Precision::kExact : Precision::kFast),
                   ModelOptions{.folder = folder, .decoder = decoder, .speech = speech}));
             });
  module.def("cache_sizes", &cache_sizes);
  module.def("cached_voice", [](const GgufFile& cache) {
    return std::pair(Flow::cached_tokens(cache), Flow::cached_steps(cache));
  });
}

}  // namespace omni::bindings
