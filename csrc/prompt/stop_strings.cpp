#include "prompt/stop_strings.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/utf8.h"

namespace omni {
namespace {

// They bound the time of a search, which runs between two passes of the decoder.
constexpr size_t kMaxStrings = 64, kMaxBytes = 4096;

}  // namespace

StopStrings::StopStrings(std::span<const std::string> strings) {
  OMNI_CHECK(strings.size() <= kMaxStrings, "there are ", strings.size(),
             " stop strings; give at most ", kMaxStrings);
  for (const std::string& each : strings) {
    OMNI_CHECK(each.size() <= kMaxBytes, "a stop string has ", each.size(), " bytes; use at most ",
               kMaxBytes);
    // Valid UTF-8 can match only whole characters, so the text is never cut within one.
    if (!each.empty()) strings_.push_back(to_utf8(to_code_points(each)));
  }
}

std::string StopStrings::push(std::string_view more) {
  if (has_matched_) return "";
  std::string text = std::exchange(held_, {}).append(more);
  size_t end = text.size();
  for (const std::string& stop : strings_) end = std::min(end, text.find(stop));
  has_matched_ = end < text.size();
  if (has_matched_) return text.substr(0, end);

  const auto begins_one = [&](size_t at) {
    const std::string_view rest = std::string_view(text).substr(at);
    return std::ranges::any_of(strings_, [&](const auto& stop) { return stop.starts_with(rest); });
  };
  for (end = 0; end < text.size() && !begins_one(end);) ++end;
  held_ = text.substr(end);
  return text.substr(0, end);
}

std::string StopStrings::finish() { return std::exchange(held_, {}); }

}  // namespace omni
