// What an engine needs beside sessions: clients, sizes, prefixes, and the towers one job at a time.
#include <algorithm>

#include "bindings/runtime.h"
#include "executor/encode.h"
#include "loader/memory_plan.h"
#include "media/mel.h"
#include "session/sequence.h"

namespace omni::bindings {
namespace {

using namespace py::literals;

// One job for a tower, among a prompt's tokens.
struct PromptMedia {
  std::shared_ptr<Media> media;
  int first, tokens, width;

  bool is_picture() const { return std::holds_alternative<Media::Views>(media->input); }
  const Media::Piece& piece() const {
    OMNI_CHECK(!is_picture(), "a picture has no samples");
    return std::get<Media::Piece>(media->input);
  }
};

// In their order, without those that came already encoded.
std::vector<PromptMedia> list_media(const Preview& prompt) {
  std::vector<PromptMedia> list;
  for (int at = 0; const InputToken& token : prompt.tokens) {
    if (token.media && !token.media->embeddings) {
      const auto found = std::find_if(list.rbegin(), list.rend(), [&](const PromptMedia& each) {
        return each.media == token.media;
      });
      PromptMedia& own = found != list.rend()
                             ? *found
                             : list.emplace_back(PromptMedia{token.media, at, 0, prompt.width});
      own.tokens = token.index + 1;
    }
    ++at;
  }
  return list;
}

std::vector<Array<uint8_t>> cut_views(const PromptMedia& self) {
  OMNI_CHECK(self.is_picture(), "a sound has no views");
  const auto& picture = std::get<Media::Views>(self.media->input);
  std::vector<Array<uint8_t>> views;
  for (const Picture& view : released([&](const StopRequest&) { return picture.cut(); }))
    views.push_back(Array<uint8_t>({view.size.height, view.size.width, 3}, view.rgb.data()));
  return views;
}

void provide(const PromptMedia& self, const Array<float>& embeddings) {
  OMNI_REQUIRE(embeddings.ndim() == 2 && embeddings.shape(0) >= self.tokens &&
                   embeddings.shape(1) == self.width,
               kMedia, "the embeddings are not [", self.tokens, ", ", self.width,
               "]; encode the media with the same model");
  self.media->embeddings = EncodedPart(to_vector(embeddings), {self.width}).source->embeddings;
}

Array<float> encode(Client& client, Media media, int width) {
  Encode work(media);
  run_released([&](const StopRequest& stop) { client.executor().run(work, stop, &client); });
  return to_array(*media.embeddings, width);
}

Array<float> encode_view(Client& client, const ImagePart& image) {
  const VisionEncoder& vision = client.executor().model().vision();
  const int patch = vision.slice_rule().patch;
  const auto [width, height] = image.picture->size;
  const int patches = width / patch * (height / patch);
  OMNI_REQUIRE(
      width % patch == 0 && height % patch == 0 && patches > 0 && patches <= kMaxViewPatches,
      kMedia, "a view of ", width, " x ", height, " is not 1 to ", kMaxViewPatches,
      " whole patches of ", patch);
  return encode(client, {Media::Views{image, {.overview = {width, height}}}},
                vision.output_width());
}

Array<float> encode_piece(Client& client, const Array<float>& samples, int padded_frames) {
  Media::Piece piece = {*AudioPart(to_vector(samples)).samples, padded_frames};
  const int64_t count = samples.size(), padded = int64_t{padded_frames} * (kInputRate / 100);
  OMNI_REQUIRE(count <= padded && padded <= int64_t{kPieceSamples} && audio_row_count(count) > 0,
               kMedia, count, " samples are not a piece of sound that is padded to ", padded_frames,
               " frames");
  return encode(client, {std::move(piece)}, client.executor().model().audio().output_width());
}

py::object describe_sight(const Runtime& runtime) {
  if (!runtime.model().networks().vision) return py::none();
  const auto [rule, rows_per_view, image_ids] = runtime.model().sight();
  return py::dict("side"_a = rule.side, "patch"_a = rule.patch, "max_slices"_a = rule.max_slices,
                  "rows_per_view"_a = rows_per_view, "image_ids"_a = image_ids);
}

void bind_prompts(py::module_& module) {
  py::class_<PromptMedia>(module, "PromptMedia")
      .def_readonly("first", &PromptMedia::first)
      .def_readonly("tokens", &PromptMedia::tokens)
      .def_property_readonly("is_picture", &PromptMedia::is_picture)
      .def_property_readonly("samples",
                             [](const PromptMedia& self) { return to_array(self.piece().samples); })
      .def_property_readonly("padded_frames",
                             [](const PromptMedia& self) { return self.piece().padded_frames; })
      .def("views", &cut_views)
      .def("provide", &provide);
  py::class_<Preview>(module, "Prompt")
      .def_property_readonly("media", &list_media)
      .def_property_readonly("keys", [](const Preview& self) {
        std::vector<int64_t> keys;
        for (const InputToken& token : self.tokens) keys.push_back(token.key);
        return to_array(keys);
      });
  py::class_<Prefix, std::shared_ptr<Prefix>>(module, "Prefix")
      .def_property_readonly("tokens", [](const Prefix& self) { return self.keys.size(); })
      .def_property_readonly("bytes",
                             [](const Prefix& self) { return self.buffer->arena.reserved_bytes(); })
      .def("shared_length", [](const Prefix& self, const Array<int64_t>& keys) {
        const std::span<const int64_t> other = to_span(keys);
        return std::ranges::mismatch(self.keys, other).in1 - self.keys.begin();
      });
}

}  // namespace

void bind_engine(py::module_& module) {
  bind_prompts(module);
  py::class_<Executor::Total>(module, "Total")
      .def_readonly("seconds", &Executor::Total::seconds)
      .def_readonly("passes", &Executor::Total::passes)
      .def_readonly("steps", &Executor::Total::steps);
  py::class_<Client, std::shared_ptr<Client>>(module, "Client")
      .def(py::init([](const Runtime& runtime) { return runtime.open_client(); }))
      .def("set_deadline", &Client::set_deadline)
      .def("cancel", &Client::cancel)
      .def("encode_view", &encode_view)
      .def("encode_piece", &encode_piece);

  module.def("session_bytes", [](const Runtime& runtime, int tokens, bool is_call, bool speaks) {
    return session_bytes(runtime.model(), tokens, is_call, speaks);
  });
  module.def("free_bytes",
             [](const Runtime& runtime) { return runtime.model().backend().free_bytes(); });
  module.def("row_width",
             [](const Runtime& runtime) { return runtime.model().decoder().stack.width(); });
  module.def("describe_sight", &describe_sight);
}

}  // namespace omni::bindings
