#include "nn/transformer.h"

#include <cmath>

namespace omni::nn {

Transformer::Transformer(const Weights& weights, bool eight_bit_cache) {
  const GgufFile& file = weights.file;
  const std::string family(file.text("general.architecture").value_or("unnamed"));
  OMNI_REQUIRE(family == "qwen3" || family == "llama", kModel, file.path(),
               ": its architecture is '", family.substr(0, 40), "'; use a qwen3 or llama decoder");
  OMNI_REQUIRE(file.text(family + ".rope.scaling.type").value_or("none") == "none" &&
                   !file.find("rope_freqs.weight"),
               kModel, file.path(), ": it uses RoPE scaling; use a model without it");

  width_ = file.count(family + ".embedding_length");
  const int heads = file.count(family + ".attention.head_count");
  const int kv_heads = file.count(family + ".attention.head_count_kv");
  const int queries = file.tensor("blk.0.attn_q.weight", {-1, width_}).shape[0];
  const int size = weights.cache_layout(1, heads, queries).head_size;
  if (heads % kv_heads || size % 2)
    file.reject(heads, " heads of ", size, " cannot share ", kv_heads);
  const int keys = kv_heads * size;
  const int inner = file.count(family + ".feed_forward_length");
  const float epsilon = file.real(family + ".attention.layer_norm_rms_epsilon").value_or(1e-6);
  layout_ = weights.cache_layout(file.count(family + ".block_count"), kv_heads, keys);
  if (eight_bit_cache) {
    OMNI_CHECK(size % 32 == 0, "an 8-bit cache needs heads of a multiple of 32, and ", file.path(),
               " has ", size, "; use the default cache");
    layout_.dtype = DType::kQ8_0;
  }

  const float base = file.real(family + ".rope.freq_base").value_or(10000);
  std::vector<float> frequencies;
  for (int i = 0; i < size; i += 2)
    frequencies.push_back(1 / std::pow(base, static_cast<float>(i) / size));
  // Llama files store the rows of Q and K permuted, so that RoPE's pairs are neighbours.
  rope_ = {weights.keep(frequencies, size / 2).data, family == "llama"};

  for (int index = 0; index < layout_.layers; ++index) {
    const std::string name = join_text("blk.", index, ".");
    const auto head_norm = [&](const char* part) {
      return family == "qwen3" ? weights.rms_norm(name + part, size, epsilon) : Norm{};
    };
    layers_.push_back(
        {.attention_norm = weights.rms_norm(name + "attn_norm", width_, epsilon),
         .q_norm = head_norm("attn_q_norm"),
         .k_norm = head_norm("attn_k_norm"),
         .mlp_norm = weights.rms_norm(name + "ffn_norm", width_, epsilon),
         .qkv = weights.fused(
             {{name + "attn_q", queries}, {name + "attn_k", keys}, {name + "attn_v", keys}},
             width_),
         .attention_out = weights.linear(name + "attn_output", queries, width_),
         .gate_up = weights.fused({{name + "ffn_gate", inner}, {name + "ffn_up", inner}}, width_),
         .down = weights.linear(name + "ffn_down", inner, width_)});
  }
  output_norm_ = weights.rms_norm("output_norm", width_, epsilon);
}

Tensor Transformer::forward(Stream& s, Tensor x, const CacheRow* rows, int wanted,
                            int sequences) const {
  for (int index = 0; index < layout_.layers; ++index) {
    ScratchScope scope(s);
    const Layer& layer = layers_[index];
    Tensor attended = self_attention(
        s, layer.qkv(s, normalize(s, x, layer.attention_norm)), {layout_, index, rows, sequences},
        {.q_norm = layer.q_norm, .k_norm = layer.k_norm, .rope = rope_});
    if (index + 1 == layout_.layers) {  // the other rows have left their keys, and are done
      x = x.last_rows(wanted);
      attended = attended.last_rows(wanted);
    }
    layer.attention_out.add_to(s, x, attended);

    const Tensor both = layer.gate_up(s, normalize(s, x, layer.mlp_norm));
    const int inner = both.columns / 2;
    const Tensor gated = s.scratch(x.rows, inner);
    s.run(op::Swiglu{gated, both.slice_columns(0, inner), both.slice_columns(inner, inner)});
    layer.down.add_to(s, x, gated);
    if (index == 0) s.tap("decoder.layer0", x);
  }
  return normalize(s, x, output_norm_);
}

}  // namespace omni::nn
