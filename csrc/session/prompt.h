// Lays text and media out as decoder rows. The layout depends only on the parts' sizes: no network
// runs here, and media rows merely point at the work that will make them.
#pragma once

#include "session/outline.h"
#include "session/work.h"

namespace omni {

struct PromptStyle {
  int max_slices = 1;
  bool image_ids = false;
  bool grid_newlines = true;
  std::string_view separator;  // between a message's parts
  bool chunk_mask = true;
  bool stream_input = false;
  int padded_frames = 0;  // of the request's longest piece of audio
};

// In mel frames, once the message's audio is joined and cut into pieces.
int longest_piece(std::span<const Part> parts);

// The rows of whole clips that are joined end to end.
std::vector<Row> clip_rows(std::span<const Part> parts, const PromptStyle& style);
std::vector<Row> image_rows(const Sight& sight, const ImagePart& image, const SlicePlan& plan);
SlicePlan plan_image(const Sight& sight, const ImagePart& image, int default_slices);

// What a picture or a sound became. The rows are its encoder's, without markers.
struct Placement {
  int rows;
  std::optional<SlicePlan> slices;
};

class Prompt {
 public:
  Prompt(const Outline& outline, const PromptStyle& style) : outline_(outline), style_(style) {}

  // Our own template, whose control tokens count.
  void markup(std::string_view text) { add({std::string(text), true}, true); }
  void text(const TextPart& part) { add(part, false); }
  void image(const ImagePart& image);
  void encoded(const EncodedPart& part);
  void rows(std::span<const Row> rows);
  // The same, between audio markers.
  void audio(std::span<const Row> rows);
  void content(std::span<const Part> parts);
  void reply_header(bool think, bool tts_template);

  std::vector<Row> finish();
  const std::vector<Placement>& placements() const { return placements_; }

 private:
  void add(const TextPart& part, bool keeps_listen);
  void add_views(std::span<const Row> views, int view_count, int columns);
  void end_stretch();

  Outline outline_;
  PromptStyle style_;
  std::vector<Row> rows_;
  std::string stretch_;  // text since the last control token or media, which is tokenized whole
  std::vector<Placement> placements_;
  int image_count_ = 0;
};

}  // namespace omni
