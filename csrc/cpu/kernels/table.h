// All kernels, for the instruction set of the file that includes this.
#pragma once

#include "cpu/kernels/attend_few.h"
#include "cpu/kernels/attend_many.h"
#include "cpu/kernels/ceilings.h"
#include "cpu/kernels/dense.h"
#include "cpu/kernels/quantize.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/spans.h"
#ifdef OMNI_SHORT_SUMS
#include "cpu/kernels/attend_shorts.h"
#include "cpu/kernels/short_blocks.h"
#else
#include "cpu/kernels/blocks.h"
#endif

namespace omni::cpu {
namespace {

constexpr Kernels make_table(const char* name) {
  return {.name = name,
          .lanes = kLanes,
          .dense_width = kDenseVectors * kLanes,
          .block_width = kBlockWidth,
          .span_input_words = kSpanInputWords,
          .has_pairs = kHasPairs,
          .short_sums = kShortSums,
          .dense = dense,
          .spans = multiply_spans,
          .blocks = blocks,
          .expand = expand,
          .finish = finish,
          .stage = stage,
          .stage_spans = stage_spans,
          .stage_span_weights = stage_span_weights,
          .quantize = quantize,
          .normalize = normalize,
          .swiglu = swiglu,
          .store_half = store_half,
          .attend_many = attend_many,
          .attend_few = attend_few,
#ifdef OMNI_SHORT_SUMS
          .stage_shorts = stage_shorts,
          .shorts = multiply_short_panel,
          .attend_shorts = attend_shorts,
#endif
          .read_memory = read_memory,
          .multiply_registers = multiply_registers};
}

}  // namespace
}  // namespace omni::cpu
