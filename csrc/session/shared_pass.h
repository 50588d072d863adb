// Steps of several sessions as one item, which reads the weights once. In `exact`, each gets what
// it would have got alone.
#pragma once

#include <exception>

#include "session/work.h"

namespace omni {

inline constexpr int kMaxSharedRows = 288;
// Decoder steps of unequal length attend row by row, which is worth it up to this many.
inline constexpr int kFewRows = 16;

bool can_share(const Work& one, const Work& other);
// What the item adds to a pass, or 0 if it cannot share one.
int shared_rows(const Work& work);

struct SharedPass : Work {
  struct Member {
    Work& work;
    std::exception_ptr& failure;  // for a fault that is this member's alone
  };

  using Work::Work;
  void run(const Networks& networks, Stream& s) override;

  std::vector<Member> members;  // each can share with the first
};

}  // namespace omni
