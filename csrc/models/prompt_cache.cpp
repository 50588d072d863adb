// Reads the makers' prompt_cache.gguf: the flow's state after a voice's prompt.
#include <algorithm>

#include "models/flow.h"

namespace omni {
namespace {

constexpr int kCacheVersion = 2;

// Fills a layer of `cache` from [heads, frames, key and value] at `first_row` of `stored`.
void load_layer(Stream& s, const StoredTensor& stored, int64_t first_row, int count,
                const nn::KvCache& cache, int layer) {
  ScratchScope scope(s);
  const size_t size = cache.layout.head_size, width = cache.layout.heads * size;
  std::vector<float> pairs(count * 2 * size), rows(count * 2 * width);
  for (int head = 0; head < cache.layout.heads; ++head) {
    stored.read_rows(first_row + int64_t{head} * stored.shape[2], pairs);
    for (int half = 0; half < 2 * count; ++half) {  // a frame's key, then its value
      std::copy_n(&pairs[half * size], size, &rows[half * width + head * size]);
    }
  }
  const Tensor x = s.upload_rows(rows, 2 * width);
  s.run(op::Append{.k = x.slice_columns(0, width),
                   .v = x.slice_columns(width, width),
                   .layout = cache.layout,
                   .layer = layer,
                   .rows = s.upload(cache.block_rows(s, 0, count)).data()});
}

void load_encoder(Stream& s, const GgufFile& file, int tokens, Conformer::State& state) {
  ScratchScope scope(s);
  auto& [low, high] = state.stacks;
  const CacheLayout& layout = low.cache.layout;
  const StoredTensor keys = file.tensor(
      "prompt_cache.conformer_att_cache",
      {layout.layers + high.cache.layout.layers, layout.heads, 2 * tokens, 2 * layout.head_size});
  // The layers over tokens hold their rows twice over, to be as long as those over frames.
  low.length = tokens;
  high.length = 2 * tokens;
  for (int layer = 0; layer < keys.shape[0]; ++layer) {
    const bool is_low = layer < layout.layers;
    const Conformer::StackState& stack = is_low ? low : high;
    load_layer(s, keys, int64_t{layer} * layout.heads * 2 * tokens, stack.length, stack.cache,
               is_low ? layer : layer - layout.layers);
  }

  const StoredTensor stored = file.tensor("prompt_cache.conformer_cnn_cache",
                                          {low.tail.rows + high.tail.rows, low.tail.columns});
  const Tensor tails = s.upload_rows(stored.values(), low.tail.columns);
  nn::copy(s, low.tail, tails.first_rows(low.tail.rows));
  nn::copy(s, high.tail, tails.last_rows(high.tail.rows));
}

void load_estimator(Stream& s, const GgufFile& file, int frames, const Dit::State& state) {
  ScratchScope scope(s);
  const CacheLayout& layout = state.caches[0].layout;
  const int width = state.tails.columns, history = Dit::kTailRows / Dit::kBranches;
  const StoredTensor keys =
      file.tensor("prompt_cache.estimator_att_cache",
                  {Dit::kBranches, layout.layers * layout.heads, frames, 2 * layout.head_size});
  const StoredTensor stored = file.tensor("prompt_cache.estimator_cnn_cache",
                                          {Dit::kBranches, layout.layers, history, 2 * width});
  const Tensor tails = s.upload_rows(stored.values(), 2 * width);
  for (int item = 0; item < Dit::kBranches * layout.layers; ++item) {
    const int branch = item / layout.layers, layer = item % layout.layers;
    load_layer(s, keys, int64_t{item} * layout.heads * frames, frames, state.caches[branch], layer);
    for (const int convolution : {0, 1}) {
      nn::copy(s, state.tail(layer, convolution).every(Dit::kBranches, branch),
               tails.slice_rows(item * history, history).slice_columns(convolution * width, width));
    }
  }
}

}  // namespace

int Flow::cached_tokens(const GgufFile& cache) {
  const int64_t version = cache.integer("mtmd.prompt_cache.version").value_or(kCacheVersion);
  OMNI_REQUIRE(version <= kCacheVersion, kModel, cache.path(), ": its version is ", version,
               ", newer than ", kCacheVersion, "; upgrade omni-cpp, or give a voice");
  const int tokens =
      cache.tensor("prompt_cache.conformer_att_cache", {-1, -1, -1, -1}).shape[2] / 2;
  if (tokens > kMaxPromptTokens || cached_steps(cache) > kMaxSteps) {
    cache.reject("it holds ", tokens, " tokens at ", cached_steps(cache),
                 " steps, past the limits of ", kMaxPromptTokens, " and ", kMaxSteps);
  }
  return tokens;
}

std::shared_ptr<const Flow::PreparedVoice> Flow::prepare(Stream& s, const GgufFile& cache) const {
  const int tokens = cached_tokens(cache);
  const std::vector<float> embedding =
      cache.tensor("prompt_cache.spk_cb", {speaker_.weight.inputs}).values();
  const auto voice = make_streaming_voice(s, embedding, tokens, cached_steps(cache), kWindowTokens);
  load_encoder(s, cache, tokens, voice->start.encoder);
  load_estimator(s, cache, 2 * tokens, voice->start.estimator);
  admit(s, voice->start, 2 * tokens, 2 * tokens);
  return voice;
}

}  // namespace omni
