// The one exception type of the runtime. Each kind maps to a Python class.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace omni {

enum class Fault { kUsage, kModel, kMedia, kDevice, kContextFull };

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

template <typename... Parts>
std::string join_text(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Fault fault, const Parts&... parts) {
  throw Error(fault, join_text(parts...));
}

}  // namespace omni

// Throws unless `condition` holds. The message is only put together on failure.
#define OMNI_REQUIRE(condition, fault, ...)                            \
  do {                                                                 \
    if (!(condition)) ::omni::fail(::omni::Fault::fault, __VA_ARGS__); \
  } while (false)

#define OMNI_CHECK(condition, ...) OMNI_REQUIRE(condition, kUsage, __VA_ARGS__)
