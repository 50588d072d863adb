// What a model takes of a card's memory. It is found by a rehearsal: the same loader and networks
// run on a stand-in that only counts, so no second account of their sizes can drift from them.
#pragma once

#include "session/model.h"

namespace omni {

// In bytes.
struct MemoryPlan {
  static constexpr int kCallRows = 4096;

  struct LaneBytes {
    size_t weights = 0, scratch = 0;
  };
  std::vector<LaneBytes> lanes;  // zeros for the CPU's

  size_t weights = 0;
  size_t working = 0;  // scratch for the largest pass of each network
  size_t voice = 0;    // the default one
  size_t session = 0;  // one duplex call that sees, hears and speaks
  Compaction compaction = Compaction::kNone;

  size_t total() const { return weights + working + voice + session; }
};

// `device` must have a GPU. The plan is as compact as it must be to fit in `room`, or can be.
MemoryPlan plan_memory(const Device& device, const ModelOptions& options, size_t room,
                       int context = MemoryPlan::kCallRows, const StopRequest& stop = {});

// Plans for what is free on the card. Throws Fault::kDevice if the model does not fit, and sets
// `notice` if it fits only in part or by being compact.
MemoryPlan fit_on_card(const Device& device, const ModelOptions& options, std::string& notice,
                       const StopRequest& stop);

}  // namespace omni
