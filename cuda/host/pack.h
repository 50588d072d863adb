// Stored weights become the panels that kernels/parameters.h describes.
#pragma once

#include "base/thread_pool.h"
#include "cuda/host/card.h"
#include "ops/backend.h"

namespace omni::cuda {

// A run of outputs that share a type.
struct PackedPart {
  DType dtype;
  bool narrow;  // whether it meets 16-bit activations on tensor cores
  int outputs;
  int pitch;  // inputs from one tap to the next
  int tiles;
  std::byte* data = nullptr;
};
using PackedParts = std::vector<PackedPart>;

Matrix pack(Card& card, ThreadPool& pool, Precision precision, const MatrixSource& source,
            Arena& arena);

}  // namespace omni::cuda
