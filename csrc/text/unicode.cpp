#include "text/unicode.h"

#include <algorithm>
#include <span>
#include <utility>

namespace omni {
namespace {

// Code points from `first` up to the next run share `value`.
struct Run {
  char32_t first : 24;
  char32_t value : 8;
};

// `whole` is canonically `first`, followed by `second` unless that is 0.
struct Mapping {
  char32_t whole, first, second;
};

// The tables' short names for the classes.
constexpr auto L = static_cast<char32_t>(CharClass::kLetter);
constexpr auto N = static_cast<char32_t>(CharClass::kNumber);
constexpr auto S = static_cast<char32_t>(CharClass::kSpace);
constexpr auto O = static_cast<char32_t>(CharClass::kOther);

// kDecompositions is sorted by `whole`, kCompositions by `first` and `second`.
#include "text/unicode_tables.inc"

constexpr char32_t kFirstMark = 0x300;  // text below this is in NFC as it stands

// Hangul syllables compose by arithmetic. Trail 0 stands for none.
constexpr char32_t kFirstSyllable = 0xAC00, kFirstLead = 0x1100, kFirstVowel = 0x1161;
constexpr char32_t kNoTrail = 0x11A7;
constexpr char32_t kLeads = 19, kVowels = 21, kTrails = 28;

bool within(char32_t code, char32_t first, char32_t count) { return code - first < count; }

int look_up(std::span<const Run> runs, char32_t code) {
  const auto after = std::partition_point(runs.begin(), runs.end(),
                                          [code](const Run& run) { return run.first <= code; });
  return std::prev(after)->value;
}

int combining_class(char32_t code) { return code < kFirstMark ? 0 : look_up(kCombiningRuns, code); }

// Hangul syllables stay whole, since composition would only put them together again.
void decompose(char32_t code, std::u32string& out) {
  const Mapping* found =
      std::partition_point(std::begin(kDecompositions), std::end(kDecompositions),
                           [code](const Mapping& mapping) { return mapping.whole < code; });
  if (found == std::end(kDecompositions) || found->whole != code) return out.push_back(code);
  decompose(found->first, out);
  if (found->second) decompose(found->second, out);
}

void order_marks(std::u32string& text) {
  const auto is_starter = [](char32_t code) { return combining_class(code) == 0; };
  for (auto end = text.begin(); end != text.end();) {
    const auto begin = std::find_if_not(end, text.end(), is_starter);
    end = std::find_if(begin, text.end(), is_starter);
    if (end - begin < 2) continue;
    std::stable_sort(begin, end, [](char32_t left, char32_t right) {
      return combining_class(left) < combining_class(right);
    });
  }
}

// 0 if the two do not compose.
char32_t compose(char32_t first, char32_t second) {
  if (second < kFirstMark) return 0;
  if (within(first, kFirstLead, kLeads) && within(second, kFirstVowel, kVowels)) {
    return kFirstSyllable + ((first - kFirstLead) * kVowels + second - kFirstVowel) * kTrails;
  }
  if (within(first, kFirstSyllable, kLeads * kVowels * kTrails) &&
      (first - kFirstSyllable) % kTrails == 0 && within(second, kNoTrail + 1, kTrails - 1)) {
    return first + second - kNoTrail;
  }
  const Mapping* found = std::partition_point(
      std::begin(kCompositions), std::end(kCompositions), [&](const Mapping& mapping) {
        return std::pair(mapping.first, mapping.second) < std::pair(first, second);
      });
  const bool listed =
      found != std::end(kCompositions) && found->first == first && found->second == second;
  return listed ? found->whole : 0;
}

}  // namespace

CharClass char_class(char32_t code) { return static_cast<CharClass>(look_up(kClassRuns, code)); }

std::u32string to_nfc(std::u32string_view text) {
  if (std::all_of(text.begin(), text.end(), [](char32_t code) { return code < kFirstMark; })) {
    return std::u32string(text);
  }
  std::u32string decomposed;
  for (char32_t code : text) decompose(code, decomposed);
  order_marks(decomposed);

  std::u32string out;
  size_t starter = std::u32string::npos;
  int last_class = 0;
  for (char32_t code : decomposed) {
    const int this_class = combining_class(code);
    if (starter != std::u32string::npos && (starter + 1 == out.size() || last_class < this_class)) {
      if (const char32_t whole = compose(out[starter], code)) {
        out[starter] = whole;
        continue;
      }
    }
    if (this_class == 0) starter = out.size();
    last_class = this_class;
    out.push_back(code);
  }
  return out;
}

}  // namespace omni
