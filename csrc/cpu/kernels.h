// The inner loops of the CPU backend. kernels/ holds their one source, and isa/ compiles it for
// each instruction set. They take plain pointers, so no library code is built with those flags.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "gguf/blocks.h"
#include "ops/backend.h"

namespace omni::cpu {

// A weight is cut into panels of a few vectors of outputs, each contiguous in memory.
//
// Dense panels are [taps * depth][width] of float32, float16, or pairs of bfloat16 for two
// consecutive inputs. Their activations are 32-bit words likewise: a float32 or such a pair.
//
// With kSpans, 128 values become 32 words of four bytes, and then their scale. Activations have one
// more word for each run of quads that is summed apart, which cancels the weights' offset.
// With `short_sums`, each run then has another, with the multipliers of its two sums.
//
// With kShorts, a row of activations or a tap of weights is pairs of 16-bit integers, and then
// their scale.
enum class Dense { kFloat, kHalf, kPairs, kSpans, kShorts };

inline constexpr int kSpanValues = 128, kSpanQuads = kSpanValues / 4;
inline constexpr int kSpanWeightWords = kSpanQuads + 1;

struct DenseJob {
  const void* panel;
  const float* x;    // words
  int64_t row_step;  // words between the inputs of two outputs
  int64_t tap_step;
  int taps;
  int depth;  // words in a tap
  int rows;
  float* sums;            // [rows, width]
  const std::byte* next;  // fetched on the way, a cache line for each word
};

// Quantized panels are a run of groups of 32 inputs. A group is, in units of `width` outputs:
//   codes   code_bits vectors of 4 bytes. Quad q is inputs 4q to 4q + 3. With 8 bits vector q is
//           quad q. Otherwise vector v has the low four bits of quads v and v + 4 in its nibbles,
//           and the one or two vectors after them have the remaining bits of all quads, in order.
//   scales  K-quants: Block::first, then Block::second. Others: the scale, then any minimum.
// In K-quants every eight groups are preceded by their scale and minimum.
constexpr int group_bytes(DType dtype) {
  return 4 * code_bits(dtype) + (is_k_quant(dtype) || code_offset(dtype) ? 2 : 4);
}
inline constexpr int kSuperHeaderBytes = 4;

// How activations become 8 bits. Only kernels with `short_sums` take any but the first.
enum class Rounding {
  kGroups,       // a group's peak becomes 127
  kSuperblocks,  // for K-quants: eight groups share a scale
  kHeadroom,     // for Q8_0: a group's scale also keeps its products' sums within 16 bits
  kLengths,      // likewise over longer runs, for Q8_0 that was rounded to kLongestWeights
};

// A 16-bit sum over half a group takes two neighbours from each quad. It is at most the product of
// the lengths of those eight codes in either factor, and these two multiply to less than 2^15.
// Rounding adds up to 1.5 to a length. The bounds cost Gaussian values a twentieth of their range.
inline constexpr float kLongestWeights = 191, kLongestInputs = 171;

// 32 activations in 8 bits, with what the offsets and minimums of the weights need.
struct ByteGroup {
  int32_t quads[8];
  float scale;
  union {
    struct {
      float sum;           // of the rounded values
      int32_t offsets[2];  // -32 times the sum of each half's codes, for Q6_K
      int32_t centring;    // -128 times the sum of all codes, for Q8_0
    } plain;
    int32_t starts[4];  // of the 16-bit sums of each run, with kHeadroom or kLengths
  };
};

// With kSuperblocks, 256 activations are a piece for each group's quads, then the summary, and
// then two pieces of starts. So a product reads little besides the codes.
union SuperblockPiece {
  int32_t quads[8];
  struct {
    int16_t totals[8];  // of each group's codes, for the minimums
    float scale;
  } summary;
  int32_t starts[4][2];  // of the 16-bit sums of each half of four groups, for Q6_K
};
inline constexpr int kSummaryPiece = 8, kStartsPiece = 9, kSuperblockPieces = 11;

struct BlockJob {
  DType dtype;
  Rounding rounding;
  const std::byte* panel;
  const void* x;  // ByteGroups or SuperblockPieces, in which a row follows the last
  int64_t group_step;
  int tap_step;
  int taps;
  int groups;  // in a tap
  int rows;
  int panels;         // more than one only with `short_sums`, and for at most kFewRows
  size_t panel_step;  // in bytes
  float* sums;        // [panels, rows, width]
};

// Queries that share keys and values.
struct AttentionJob {
  const std::byte* keys;
  const std::byte* values;
  DType dtype;
  int head_size;
  int count;
  const float* const* queries;
  float* const* outputs;
  const int32_t* visible;
  // For the conformer: each query's table row for key 0. Later keys take earlier rows.
  const float* const* distances;
  int64_t distance_stride;
  const float* key_bias;
  const float* distance_bias;
};

// The most rows of a job. Their sums are finished together, while they are in the first cache.
inline constexpr int kRowBlock = 108;
// A product with so few rows waits for memory, which is faster when several panels are read at
// once.
inline constexpr int kFewRows = 2, kPanelsAtOnce = 4;
inline constexpr int kMaxLanes = 16;
inline constexpr int kMaxPanelWidth = 64;
inline constexpr int kFewQueries = 8;

struct Kernels {
  const char* name;
  int lanes;
  int dense_width;
  int block_width;
  int span_input_words;
  bool has_pairs;
  bool short_sums;  // products of bytes are summed in 16 bits, as on AVX2 without VNNI

  void (*dense)(Dense format, const DenseJob& job);
  void (*spans)(const DenseJob& job);  // of one tap
  void (*blocks)(const BlockJob& job);
  // Writes a quantized panel as block_width columns of a float32 panel.
  void (*expand)(DType dtype, const std::byte* panel, int groups, float* dense);
  // The epilogue of a Linear for sums[rows, columns] with the given width, at (row, column).
  void (*finish)(const op::Linear& op, float* sums, int width, int row, int rows, int column,
                 int columns);

  // One row of activations, after `before`, as words of a dense format.
  void (*stage)(Dense format, const Activation& before, const float* x, int count, float* words);
  void (*stage_spans)(const Activation& before, const float* x, int count, float* words);
  void (*stage_span_weights)(const float* row, int count, float* words);
  // One row of activations as groups or pieces `step` apart. The last group is padded with zeros.
  void (*quantize)(Rounding rounding, const Activation& before, const float* x, int count,
                   void* groups, int step);

  void (*normalize)(const Norm& norm, const Activation& after, const float* x, int count, float* y);
  void (*swiglu)(const float* gate, const float* up, int count, float* y);
  void (*store_half)(const float* x, int count, uint16_t* y);

  // Up to dense_width queries, one in each lane. With `pairs`, products are in bfloat16.
  void (*attend_many)(const AttentionJob& job, bool pairs);
  // Up to kFewQueries, for heads of a multiple of four vectors.
  void (*attend_few)(const AttentionJob& job);

  // In 16-bit integers, and only with `short_sums`. The last takes up to kMaxPanelWidth queries.
  void (*stage_shorts)(const Activation& before, const float* x, int count, float* words);
  void (*shorts)(const DenseJob& job);
  void (*attend_shorts)(const AttentionJob& job);

  // What the machine can do at best: these only read memory, or only multiply in registers. The
  // last returns how many operations it did.
  int32_t (*read_memory)(const std::byte* data, size_t bytes);
  double (*multiply_registers)(Tolerance width, int rounds);
};

// The instruction sets that this machine runs, best first, ending with "scalar".
std::vector<std::string_view> available_isas();
// OMNI_CPP_ISA, or else the best.
std::string_view default_isa();
// Null for "scalar". Throws Fault::kDevice for one that is not available.
const Kernels* kernels_for(std::string_view isa);

}  // namespace omni::cpu
