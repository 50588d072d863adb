#include "prompt/prompt.h"

#include <algorithm>
#include <utility>

#include "base/digest.h"
#include "media/mel.h"

namespace omni {
namespace {

constexpr int kMaxSlices = 64;
constexpr int kTokensPerSecond = 10;

void add_media_tokens(std::vector<InputToken>& tokens, const std::shared_ptr<Media>& media,
                      bool is_picture, uint64_t digest, int count) {
  for (int index = 0; index < count; ++index) {
    const int64_t even = mix(digest, index) >> 3 << 1;
    tokens.push_back({-even - (is_picture ? 1 : 2), media, index});
  }
}

int frame_count(size_t samples) { return (samples + 159) / 160; }

}  // namespace

int longest_piece(std::span<const Part> parts) {
  size_t samples = 0;
  for (const Part& part : parts) {
    if (const auto* audio = std::get_if<AudioPart>(&part)) samples += audio->count;
    if (const auto* given = std::get_if<EncodedPart>(&part)) samples += given->shape.samples;
  }
  return frame_count(std::min<size_t>(samples, kPieceSamples));
}

std::vector<InputToken> clip_tokens(std::span<const Part> parts, const PromptStyle& style) {
  const int padded_frames = std::max(style.padded_frames, longest_piece(parts));
  uint64_t digest = mix(padded_frames, style.chunk_mask);
  std::vector<float> joined;  // empty in a plan
  size_t total = 0;
  for (const Part& part : parts) {
    const auto* audio = std::get_if<AudioPart>(&part);
    if (!audio) continue;
    joined.insert(joined.end(), audio->samples->begin(), audio->samples->end());
    total += audio->count;
    digest = mix(digest, audio->digest);
  }
  std::vector<InputToken> tokens;
  for (size_t start = 0; start < total; start += kPieceSamples) {
    const size_t count = std::min<size_t>(kPieceSamples, total - start);
    Media::Piece piece = {{}, padded_frames, style.chunk_mask};
    if (joined.size() == total)
      piece.samples.assign(joined.begin() + start, joined.begin() + start + count);
    add_media_tokens(tokens, std::make_shared<Media>(Media{std::move(piece)}), false,
                     mix(digest, start), audio_row_count(count));
  }
  return tokens;
}

SlicePlan plan_image(const Sight& sight, const ImagePart& image, int default_slices) {
  SliceRule rule = sight.rule;
  rule.max_slices = image.max_slices.value_or(default_slices);
  OMNI_CHECK(rule.max_slices >= 1 && rule.max_slices <= kMaxSlices, "max_slices is ",
             rule.max_slices, "; use a value from 1 to ", kMaxSlices);
  return plan_slices(image.picture->size, rule);
}

std::vector<InputToken> image_tokens(const Sight& sight, const ImagePart& image,
                                     const SlicePlan& plan) {
  std::vector<InputToken> tokens;
  add_media_tokens(tokens, std::make_shared<Media>(Media{Media::Views{image, plan}}), true,
                   mix(mix(image.digest, plan.columns), plan.rows),
                   plan.view_count() * sight.rows_per_view);
  return tokens;
}

void Prompt::add(const TextPart& part, bool keeps_listen) {
  if (!part.special) {
    stretch_ += part.text;
    return;
  }
  const Tokenizer& tokenizer = config_.tokenizer;
  for (const Token token : tokenizer.encode(part.text, true)) {
    if (!tokenizer.is_added(token)) {
      stretch_ += tokenizer.bytes(token);
      continue;
    }
    end_stretch();
    if (keeps_listen || token != config_.special.listen) tokens_.push_back({token});
  }
}

void Prompt::end_stretch() {
  for (const Token token : config_.tokenizer.encode(stretch_)) tokens_.push_back({token});
  stretch_.clear();
}

void Prompt::tokens(std::span<const InputToken> tokens) {
  end_stretch();
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
}

void Prompt::image(const ImagePart& image) {
  const Sight& sight = config_.require_sight();
  const SlicePlan plan = plan_image(sight, image, style_.max_slices);
  const std::vector<InputToken> views = image_tokens(sight, image, plan);
  placements_.push_back({static_cast<int>(views.size()), plan});
  add_views(views, plan.view_count(), plan.columns);
}

void Prompt::encoded(const EncodedPart& part) {
  OMNI_CHECK(config_.special.is_omni(),
             "this is a text-only model, which takes no media; use MiniCPM-o 4.5 for that");
  const int width = config_.width;
  OMNI_REQUIRE(part.shape.width == width, kMedia, "the encoded media has tokens of ",
               part.shape.width, " values, and this model takes ", width,
               "; encode it with the same model");
  std::vector<InputToken> given;
  add_media_tokens(given, part.source, !part.is_sound(), part.digest, part.token_count);
  part.is_sound() ? audio(given) : add_views(given, part.shape.views, part.shape.columns);
}

void Prompt::add_views(std::span<const InputToken> views, int view_count, int columns) {
  const size_t count = views.size() / view_count;
  if (style_.image_ids) markup(join_text("<image_id>", image_count_++, "</image_id>"));
  for (int view = 0; view < view_count; ++view) {
    if (style_.grid_newlines && view > 1 && (view - 1) % columns == 0) markup("\n");
    markup(view == 0 ? "<image>" : "<slice>");
    tokens(views.subspan(view * count, count));
    markup(view == 0 ? "</image>" : "</slice>");
  }
}

void Prompt::audio(std::span<const InputToken> clip) {
  if (style_.stream_input && clip.empty()) return;
  do {
    const size_t count =
        style_.stream_input ? std::min<size_t>(clip.size(), kTokensPerSecond) : clip.size();
    markup("<|audio_start|>");
    tokens(clip.first(count));
    markup("<|audio_end|>");
    clip = clip.subspan(count);
  } while (!clip.empty());
}

void Prompt::content(std::span<const Part> parts) {
  const std::vector<InputToken> clips = clip_tokens(parts, style_);
  std::span<const InputToken> left = clips;
  for (const Part& part : parts) {
    if (&part != parts.data()) stretch_ += style_.separator;
    if (const auto* words = std::get_if<TextPart>(&part)) text(*words);
    if (const auto* picture = std::get_if<ImagePart>(&part)) image(*picture);
    if (const auto* given = std::get_if<EncodedPart>(&part)) encoded(*given);
    if (const auto* sound = std::get_if<AudioPart>(&part)) {
      config_.require_hearing();
      // Joined clips may give fewer tokens than their own lengths promise, or more.
      const int count = std::min<size_t>(left.size(), audio_row_count(sound->count));
      placements_.push_back({count});
      audio(left.first(count));
      left = left.subspan(count);
    }
  }
}

void Prompt::reply_header(bool think, bool tts_template) {
  const SpecialTokens& special = config_.special;
  markup("<|im_start|>assistant\n");
  if (!think && special.think != kNoToken) markup("<think>\n\n</think>\n\n");
  if (tts_template && special.tts_bos != kNoToken) markup("<|tts_bos|>");
}

std::vector<InputToken> Prompt::finish() {
  end_stretch();
  return std::exchange(tokens_, {});
}

}  // namespace omni
