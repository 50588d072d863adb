// What the published GGUF files leave out. Our converter writes these as `omni.*` keys.
#pragma once

#include <cstdint>
#include <string_view>

namespace omni::defaults {

inline constexpr int kFormatVersion = 1;

inline constexpr int kMaxSlices = 9;
inline constexpr bool kImageIds = true;
inline constexpr double kChunkSeconds = 1;

inline constexpr int kAudioBosRow = 151687;
inline constexpr int kTextEosRow = 151692;
inline constexpr std::string_view kAttentionType = "full_attention";
inline constexpr int kAttentionWindow = 300;
inline constexpr double kGuidanceRate = 0.7;

// The bad tokens are those that are not whole UTF-8 or hold one of these, and five more.
inline constexpr std::string_view kBadCharacters[] = {"\n", "\r", "(", ")", "（", "）", "\uFFFD"};
inline constexpr int32_t kBadTokens[] = {37945, 78903, 90395, 95053, 96050};

}  // namespace omni::defaults
