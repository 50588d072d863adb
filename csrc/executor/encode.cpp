#include "executor/encode.h"

#include "media/mel.h"

namespace omni {

Encode::Encode(Media& media)
    : Work(std::holds_alternative<Media::Views>(media.input) ? Stage::kVision : Stage::kAudio),
      media_(media) {}

void Encode::prepare(const Model& model) {
  if (const auto* picture = std::get_if<Media::Views>(&media_.input)) {
    const VisionEncoder& vision = model.vision();
    views_ = picture->cut();
    embeddings_.reserve(views_.size() * vision.rows_per_view() * vision.output_width());
  } else if (const auto* chunk = std::get_if<Media::Chunk>(&media_.input)) {
    embeddings_.reserve(chunk->count / AudioEncoder::kPooledRows * model.audio().output_width());
  }
}

void Encode::run(const Model& model, Stream& s) {
  for (const Picture& view : views_) {
    const ScratchScope scope(s);
    const int patch = model.vision().slice_rule().patch;
    const std::span<float> values = s.host<float>(patch_values(view.size, patch));
    flatten_patches(view, patch, values);
    const Size grid = {view.size.width / patch, view.size.height / patch};
    s.download_onto(embeddings_,
                    model.vision().encode(s, s.upload_rows(values, 3 * patch * patch), grid));
  }
  if (const auto* piece = std::get_if<Media::Piece>(&media_.input)) {
    s.download_onto(embeddings_,
                    model.audio().encode_piece(s, offline_mel(piece->samples), piece->padded_frames,
                                               piece->chunk_mask));
  }
  if (const auto* chunk = std::get_if<Media::Chunk>(&media_.input)) {
    const auto& [mel, skip, count, position, cache] = *chunk;
    s.download_onto(embeddings_, model.audio().encode_chunk(s, s.upload_rows(mel, kMelBins), skip,
                                                            count, cache, position));
  }
  media_.embeddings = std::move(embeddings_);
}

}  // namespace omni
