#include "base/error.h"
#include "bindings/runtime.h"
#include "media/image.h"
#include "media/mel.h"
#include "media/spectrum.h"
#include "media/stack.h"
#include "media/voice_features.h"

namespace omni::bindings {
namespace {

using namespace py::literals;
using Pixels = Array<uint8_t>;
using Pair = std::pair<int, int>;

Picture from_pixels(const Pixels& pixels) {
  OMNI_REQUIRE(pixels.ndim() == 3 && pixels.shape(2) == 3 && pixels.size() <= 3 * kMaxPixels,
               kMedia, "a picture must be [height, width, 3], with at most ", kMaxPixels,
               " pixels");
  return {{static_cast<int>(pixels.shape(1)), static_cast<int>(pixels.shape(0))},
          to_vector(pixels)};
}

Pixels to_pixels(const Picture& picture) {
  return Pixels({picture.size.height, picture.size.width, 3}, picture.rgb.data());
}

Pair to_pair(Size size) { return {size.width, size.height}; }

void bind_pictures(py::module_& module) {
  py::class_<SlicePlan>(module, "SlicePlan")
      .def_property_readonly("overview",
                             [](const SlicePlan& self) { return to_pair(self.overview); })
      .def_property_readonly("slice", [](const SlicePlan& self) { return to_pair(self.slice); })
      .def_readonly("columns", &SlicePlan::columns)
      .def_readonly("rows", &SlicePlan::rows);

  module.def(
      "plan_slices",
      [](Pair size, int max_slices, int side, int patch) {
        return plan_slices({size.first, size.second}, {side, patch, max_slices});
      },
      "size"_a, "max_slices"_a, "side"_a = SliceRule().side, "patch"_a = SliceRule().patch);
  module.def("stack_size", [](Pair size, int count) {
    return to_pair(stack_size(std::vector<Picture>(count, {{size.first, size.second}})));
  });
  module.def("resize", [](const Pixels& pixels, Pair size) {
    const Picture picture = from_pixels(pixels);
    return to_pixels(
        released([&](const StopRequest&) { return resize(picture, {size.first, size.second}); }));
  });
  module.def("cut_views", [](const Pixels& pixels, const SlicePlan& plan) {
    const Picture picture = from_pixels(pixels);
    std::vector<Pixels> views;
    for (const Picture& view :
         released([&](const StopRequest&) { return cut_views(picture, plan); }))
      views.push_back(to_pixels(view));
    return views;
  });
  module.def("stack_pictures", [](const std::vector<Pixels>& frames) {
    std::vector<Picture> pictures;
    for (const Pixels& frame : frames) pictures.push_back(from_pixels(frame));
    return to_pixels(stack_pictures(pictures));
  });
}

void bind_mel(py::module_& module) {
  module.def("audio_row_count", &audio_row_count);
  module.def("mel_filters", [] { return to_array(mel_filters(), kSpectrumBins); });
}

void bind_voice_features(py::module_& module) {
  module.attr("PROMPT_RATE") = kPromptRate;
  module.def("resample", [](const Array<float>& samples, int from_rate, int to_rate) {
    return to_array(resample(to_span(samples), from_rate, to_rate));
  });
  module.def("speech_tokenizer_mel", [](const Array<float>& samples) {
    return to_array(speech_tokenizer_mel(to_span(samples)), kTokenizerMelBins);
  });
  module.def("prompt_mel", [](const Array<float>& samples, int frames) {
    return to_array(prompt_mel(to_span(samples), frames), kVoiceBins);
  });
  module.def("speaker_fbank", [](const Array<float>& samples) {
    return to_array(speaker_fbank(to_span(samples)), kVoiceBins);
  });
}

}  // namespace

void bind_media(py::module_ module) {
  bind_pictures(module);
  bind_mel(module);
  bind_voice_features(module);
}

}  // namespace omni::bindings
