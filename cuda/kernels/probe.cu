// Runs each wrapped instruction once in one warp, so that the host can hold it against its twin.
#include "cuda/kernels/common.h"

namespace omni::cuda {

OMNI_DEVICE void probe(const Probe& parameters) {
  const int index = lane_index();
  ProbeLane lane = parameters.lanes[index];
  mma(lane.sums, lane.a, lane.b[0], lane.b[1]);
  lane.shuffled = shuffle_xor(lane.a[0], 21);
  lane.packed = pack_halves(lane.wide[0], lane.wide[1]);
  lane.difference = subtract_halves(lane.a[0], lane.a[1]);
  lane.fused = multiply_add_halves(lane.a[0], lane.a[1], lane.a[2]);
  lane.widened[0] = half_of(lane.b[0], 0);
  lane.widened[1] = half_of(lane.b[0], 1);

  // Each lane's `a` becomes a row of the matrices. A second copy is zeros in odd lanes.
  uint32_t* row = dynamic_shared<uint32_t>() + 4 * index;
  copy_async(row, parameters.lanes[index].a, true);
  commit_copies();
  copy_async(row + 4 * kWarp, parameters.lanes[index].a, index % 2 == 0);
  commit_copies();
  wait_copies<1>();
  sync_block();
  load_matrices(lane.plain, row);
  load_matrices_transposed(lane.transposed, row);
  wait_copies<0>();
  for (int i = 0; i < 4; ++i) lane.copied[i] = row[4 * kWarp + i];
  parameters.lanes[index] = lane;
}
OMNI_KERNEL(probe, Probe, kWarp, probe)

}  // namespace omni::cuda
