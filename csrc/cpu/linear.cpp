// Products and convolutions: stage the activations once, then share the panels among the threads.
#include <algorithm>

#include "cpu/machine.h"

namespace omni::cpu {
namespace {

// A part's panels, and the column of the output where they begin.
struct Target {
  const op::Linear& op;
  const PackedPart& part;
  int column;

  void finish(const Kernels& kernels, float* sums, int width, int panel, int row, int rows) const {
    const int columns = std::min(width, part.outputs - panel * width);
    kernels.finish(op, sums, width, row, rows, column + panel * width, columns);
  }
};

// With the padding.
int input_rows(const op::Linear& op) {
  return (op.y.rows - 1) * op.stride + (op.weight->taps - 1) * op.dilation + 1;
}

struct StagedRows {
  const float* words;  // from the first row of padding
  int depth;
  int64_t stride;
};

// A convolution reads overlapping rows of this one copy, so it needs no im2col buffer.
StagedRows stage_rows(const Machine& machine, const op::Linear& op, Dense format, int depth,
                      Arena& scratch) {
  const int rows = input_rows(op);
  const int room = format == Dense::kShorts ? op.x.columns + machine.kernels.lanes : depth;
  // An odd number of cache lines keeps the rows of a tile in different cache sets.
  const int stride = room > 64 ? (divide_up(room, 16) | 1) * 16 : room;
  const Tensor staged = scratch.tensor(rows, stride);

  machine.pool.run_ranges(rows, row_grain(op.x.columns), [&](int first, int last) {
    for (int row = first; row < last; ++row) {
      const int source = row - op.padding;
      float* words = staged.row(row);
      if (source < 0 || source >= op.x.rows) {
        std::fill_n(words, depth, 0.0f);
      } else if (format == Dense::kSpans) {
        machine.kernels.stage_spans(op.before, op.x.row(source), op.x.columns, words);
      } else if (format == Dense::kShorts) {
        machine.kernels.stage_shorts(op.before, op.x.row(source), op.x.columns, words);
      } else {
        machine.kernels.stage(format, op.before, op.x.row(source), op.x.columns, words);
      }
    }
  });
  return {staged.data, depth, stride};
}

// Calls work(panel, first row, last row, worker). A task keeps to one panel, which then stays in
// its core's cache, and a thread's next task is most likely the next panel. With `by_blocks` a task
// has one block of rows, so that those stay in the cache instead.
void share_panels(ThreadPool& pool, int panels, int rows,
                  FunctionRef<void(int, int, int, int)> work, bool by_blocks = false) {
  const int blocks = divide_up(rows, kRowBlock);
  const int splits = by_blocks ? blocks : std::min(blocks, divide_up(8 * pool.size(), panels));
  pool.run(panels * splits, [&](int task, int worker) {
    const int64_t split = task / panels;
    const int first = blocks * split / splits * kRowBlock;
    const int last = std::min<int>(rows, blocks * (split + 1) / splits * kRowBlock);
    work(task % panels, first, last, worker);
  });
}

void multiply_panel(const Kernels& kernels, const Target& target, const StagedRows& x, Dense format,
                    const void* weights, const std::byte* next, int panel, int first, int last) {
  const op::Linear& op = target.op;
  alignas(64) float sums[kRowBlock * kMaxPanelWidth];
  for (int row = first; row < last; row += kRowBlock) {
    const int rows = std::min(kRowBlock, last - row);
    const DenseJob job = {.panel = weights,
                          .x = x.words + row * op.stride * x.stride,
                          .row_step = op.stride * x.stride,
                          .tap_step = op.dilation * x.stride,
                          .taps = op.weight->taps,
                          .depth = x.depth,
                          .rows = rows,
                          .sums = sums,
                          .next = row == first ? next : nullptr};
    format == Dense::kSpans    ? kernels.spans(job)
    : format == Dense::kShorts ? kernels.shorts(job)
                               : kernels.dense(format, job);
    target.finish(kernels, sums, kernels.dense_width, panel, row, rows);
  }
}

void multiply_dense(const Machine& machine, const Target& target, Arena& scratch) {
  const PackedPart& part = target.part;
  const int inputs = target.op.x.columns, rows = target.op.y.rows;
  const int depth = part.format == Dense::kPairs    ? divide_up(inputs, 2)
                    : part.format == Dense::kShorts ? short_words(inputs)
                    : part.format == Dense::kSpans
                        ? divide_up(inputs, kSpanValues) * machine.kernels.span_input_words
                        : inputs;
  const StagedRows x = stage_rows(machine, target.op, part.format, depth, scratch);
  const auto work = [&](int panel, int first, int last, int) {
    const int likely_next = panel + 1;
    const bool fetches = rows > 4 && likely_next < part.panels;
    multiply_panel(machine.kernels, target, x, part.format, part.data + panel * part.panel_bytes,
                   fetches ? part.data + likely_next * part.panel_bytes : nullptr, panel, first,
                   last);
  };
  // Narrow panels of bytes use each activation too briefly to fetch it from further away.
  const bool by_blocks = part.format == Dense::kSpans && machine.kernels.short_sums;
  share_panels(machine.pool, part.panels, rows, work, by_blocks);
}

// `exact`: each thread expands one panel at a time to float32.
void multiply_expanded(const Machine& machine, const Target& target, Arena& scratch) {
  const Kernels& kernels = machine.kernels;
  const PackedPart& part = target.part;
  const int depth = target.op.x.columns, pieces = kernels.dense_width / kernels.block_width;
  const StagedRows x = stage_rows(machine, target.op, Dense::kFloat, depth, scratch);
  const Tensor expanded = scratch.tensor(machine.pool.size(), depth * kernels.dense_width);
  share_panels(machine.pool, divide_up(part.panels, pieces), target.op.y.rows,
               [&](int panel, int first, int last, int worker) {
                 for (int piece = 0; piece < pieces; ++piece) {
                   const int source = std::min(panel * pieces + piece, part.panels - 1);
                   kernels.expand(part.dtype, part.data + source * part.panel_bytes,
                                  depth / kGroupValues,
                                  expanded.row(worker) + piece * kernels.block_width);
                 }
                 multiply_panel(kernels, target, x, Dense::kFloat, expanded.row(worker), nullptr,
                                panel, first, last);
               });
}

struct ByteRows {
  const std::byte* pieces = nullptr;  // [pieces, rows], from the first row of padding
  int piece_bytes = 0;
  int rows = 0;
  Rounding rounding = Rounding::kGroups;
};

ByteRows quantize_rows(const Machine& machine, const op::Linear& op, Rounding rounding,
                       Arena& scratch) {
  const bool shared = rounding == Rounding::kSuperblocks;
  const int groups = divide_up(op.x.columns, kGroupValues), rows = input_rows(op);
  const int64_t pieces = shared ? groups / 8 * kSuperblockPieces : groups;
  const int size = shared ? sizeof(SuperblockPiece) : sizeof(ByteGroup);
  std::byte* bytes = scratch.bytes(pieces * rows * size);
  machine.pool.run_ranges(rows, row_grain(op.x.columns), [&](int first, int last) {
    for (int row = first; row < last; ++row) {
      const int source = row - op.padding;
      if (source < 0 || source >= op.x.rows) {
        for (int64_t piece = 0; piece < pieces; ++piece)
          std::fill_n(bytes + (piece * rows + row) * size, size, std::byte{});
      } else {
        machine.kernels.quantize(rounding, op.before, op.x.row(source), op.x.columns,
                                 bytes + row * size, rows);
      }
    }
  });
  return {bytes, size, rows, rounding};
}

void multiply_bytes(const Machine& machine, const Target& target, const ByteRows& x) {
  const op::Linear& op = target.op;
  const PackedPart& part = target.part;
  const Kernels& kernels = machine.kernels;
  const int width = kernels.block_width;
  // A panel of bytes is read twice as fast as one of nibbles, so half as many keep memory busy.
  const int streams = is_k_quant(part.dtype) ? kPanelsAtOnce : kPanelsAtOnce / 2;
  const int at_once = kernels.short_sums && op.y.rows <= kFewRows ? streams : 1;
  // A task's panels are this far apart, so that the next task continues each stream of memory.
  const int apart = divide_up(part.panels, at_once);
  const auto work = [&](int panel, int first, int last, int) {
    alignas(64) float sums[kRowBlock * kMaxPanelWidth];
    const int panels = divide_up(part.panels - panel, apart);
    // The kernel takes consecutive rows, which a stride does not give.
    const int most = op.stride == 1 ? kRowBlock : 1;
    for (int row = first; row < last; row += most) {
      const int rows = std::min(most, last - row);
      kernels.blocks({.dtype = part.dtype,
                      .rounding = part.rounding,
                      .panel = part.data + panel * part.panel_bytes,
                      .x = x.pieces + row * op.stride * x.piece_bytes,
                      .group_step = x.rows,
                      .tap_step = op.dilation,
                      .taps = op.weight->taps,
                      .groups = divide_up(op.x.columns, kGroupValues),
                      .rows = rows,
                      .panels = panels,
                      .panel_step = apart * part.panel_bytes,
                      .sums = sums});
      for (int i = 0; i < panels; ++i)
        target.finish(kernels, sums + i * rows * width, width, panel + i * apart, row, rows);
    }
  };
  share_panels(machine.pool, apart, op.y.rows, work);
}

}  // namespace

void linear(const Machine& machine, const op::Linear& op, Arena& scratch) {
  if (op.y.rows == 0) return;
  ByteRows bytes;
  int column = 0;
  for (const PackedPart& part : *static_cast<const PackedParts*>(op.weight->packed.get())) {
    const Target target = {op, part, column};
    if (!part.quantized) {
      multiply_dense(machine, target, scratch);
    } else if (machine.precision == Precision::kExact) {
      multiply_expanded(machine, target, scratch);
    } else {
      if (!bytes.pieces || bytes.rounding != part.rounding)
        bytes = quantize_rows(machine, op, part.rounding, scratch);
      multiply_bytes(machine, target, bytes);
    }
    column += part.outputs;
  }
}

}  // namespace omni::cpu
