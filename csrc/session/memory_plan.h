// What a model takes of a card's memory. It is found by a rehearsal: the same loader and networks
// run on a stand-in that only counts, so no second account of their sizes can drift from them.
#pragma once

#include "session/model.h"

namespace omni {

// In bytes.
struct MemoryPlan {
  struct LaneBytes {
    size_t weights = 0, scratch = 0;
  };
  std::vector<LaneBytes> lanes;  // zeros for the CPU's

  size_t weights = 0;
  size_t working = 0;  // scratch for the largest pass of each network
  size_t voice = 0;    // the default one
  size_t session = 0;  // one duplex call that sees, hears and speaks
  size_t row = 0;      // each further row of its context
  Compaction compaction = Compaction::kNone;

  size_t total() const { return weights + working + voice + session; }
};

// `device` must have a GPU. The plan is as compact as it must be to fit in `room`, or can be.
MemoryPlan plan_memory(const Device& device, const ModelOptions& options, size_t room,
                       int context = kCallContext, const StopRequest& stop = {});

struct CardFit {
  MemoryPlan plan;
  bool holds_model = false;
  bool holds_long_session = false;  // with the default context of chat and streaming
  std::string notice;               // empty if nothing is short
};

// Plans for what is free on the card.
CardFit fit_on_card(const Device& device, const ModelOptions& options, const StopRequest& stop);

}  // namespace omni
