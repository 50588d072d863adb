// The little that the native tests need: a count of checks, and a closing line.
#pragma once

#include <iostream>

#include "base/error.h"

namespace omni::testing {

inline int passed = 0, failed = 0;

template <typename... Parts>
void check(bool condition, const Parts&... description) {
  ++(condition ? passed : failed);
  if (!condition) std::cout << "FAILED " << join_text(description...) << std::endl;
}

inline int finish() {
  std::cout << passed << " passed, " << failed << " failed" << std::endl;
  return failed > 0 || passed == 0;
}

}  // namespace omni::testing
