#include "nn/layers.h"

namespace omni::nn {

Tensor Linear::operator()(Stream& s, Tensor x, op::Linear options) const {
  if (!options.y) {
    const int reach = options.dilation * (weight.taps - 1);
    options.y =
        s.scratch((x.rows + 2 * options.padding - reach - 1) / options.stride + 1, outputs());
  }
  options.x = x;
  options.weight = &weight;
  options.bias = bias;
  s.run(options);
  return options.y;
}

void Linear::add_to(Stream& s, Tensor total, Tensor x, op::Linear options) const {
  options.y = options.residual = total;
  (*this)(s, x, options);
}

Tensor normalize(Stream& s, Tensor x, const Norm& norm, Activation after) {
  const Tensor y = s.scratch(x.rows, x.columns);
  s.run(op::Normalize{y, x, norm, after});
  return y;
}

Tensor gather(Stream& s, Tensor table, std::span<const int32_t> indices) {
  const Tensor y = s.scratch(indices.size(), table.columns);
  s.run(op::Gather{y, table, s.upload(indices).data()});
  return y;
}

void add_gathered(Stream& s, Tensor total, Tensor table, std::span<const int32_t> indices) {
  s.run(op::Gather{total, table, s.upload(indices).data(), true});
}

Tensor zeros(Stream& s, int rows, int columns) {
  return s.upload_rows(s.host<float>(columns), columns).repeated(rows);
}

Tensor extend(Stream& s, Tensor tail, Tensor x) {
  const Tensor joined = s.scratch(tail.rows + x.rows, x.columns);
  copy(s, joined.first_rows(tail.rows), tail);
  copy(s, joined.last_rows(x.rows), x);
  copy(s, tail, joined.last_rows(tail.rows));
  return joined;
}

Tensor self_attention(Stream& s, Tensor qkv, const AttentionPlace& place, op::Append options,
                      const op::Relative& relative) {
  const int keys = place.layout.heads * place.layout.head_size;
  const int queries = qkv.columns - 2 * keys;
  options.q = qkv.slice_columns(0, queries);
  options.k = qkv.slice_columns(queries, keys);
  options.v = qkv.slice_columns(queries + keys, keys);
  options.layout = place.layout;
  options.layer = place.layer;
  options.rows = place.rows;
  s.run(options);
  const Tensor y = s.scratch(qkv.rows, queries);
  const RowGroup whole = {qkv.rows, place.sequences};
  int first = 0;
  for (const auto [rows, sequences] : place.groups.empty() ? std::span(&whole, 1) : place.groups) {
    s.run(op::Attend{y.slice_rows(first, rows), options.q.slice_rows(first, rows), place.layout,
                     place.layer, place.rows + first, sequences, relative});
    first += rows;
  }
  return y;
}

void EncoderLayer::forward(Stream& s, Tensor x, const AttentionPlace& place,
                           const op::Relative& relative) const {
  {
    ScratchScope scope(s);
    const Tensor projected = qkv(s, normalize(s, x, attention_norm));
    attention_out.add_to(s, x, self_attention(s, projected, place, {}, relative));
  }
  ScratchScope scope(s);
  down.add_to(s, x, up(s, normalize(s, x, mlp_norm), {.after = activation}));
}

}  // namespace omni::nn
