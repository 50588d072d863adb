// Voice files, as voice.py writes them, and the default voice.
#include <cmath>
#include <filesystem>

#include "capi/boundary.h"
#include "capi/wav.h"
#include "media/voice_features.h"

namespace omni::capi {
namespace {

constexpr int kVoiceFormatVersion = 1;
constexpr const char* kClip = "assets/HT_ref_audio.wav";

std::vector<float> finite_values(const GgufFile& file, std::string_view name) {
  const StoredTensor* tensor = file.find(name);
  std::vector<float> values = tensor ? tensor->values() : std::vector<float>();
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); }))
    file.reject("its ", name, " has values that are NaN or infinite");
  return values;
}

Voice read_voice(const char* path) {
  const GgufFile file(path, "make the voice again with omni-cpp voice");
  if (file.text("general.architecture") != "omni-voice") file.reject("it is not a voice");
  const int version = file.count("omni.format_version");
  OMNI_REQUIRE(version <= kVoiceFormatVersion, kModel, path, ": its format version is ", version,
               "; upgrade libomni");
  VoicePrompt prompt = {.mel = finite_values(file, "mel"),
                        .embedding = finite_values(file, "embedding")};
  for (const float token : finite_values(file, "tokens")) {
    if (token < 0 || token >= 1 << 24 || token != std::trunc(token))
      file.reject(token, " is not a speech token");
    prompt.tokens.push_back(static_cast<int32_t>(token));
  }
  if (prompt.embedding.empty() || prompt.mel.size() != 2 * kVoiceBins * prompt.tokens.size())
    file.reject("its tensors are missing, or of sizes that do not belong together");
  Voice voice = {std::move(prompt)};
  if (file.find("audio")) voice.clip.emplace(finite_values(file, "audio"));
  return voice;
}

// The model works without the clip, so one that cannot be used is only left out.
std::optional<AudioPart> read_clip(const std::filesystem::path& path) {
  const std::optional<Wav> wav = read_wav(path);
  if (!wav) return std::nullopt;
  try {
    return to_audio(wav->samples.data(), wav->samples.size(), wav->rate);
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

void find_default_voice(omni_model& handle, const std::string& folder) {
  const Networks& networks = handle.runtime->model().networks();
  const std::filesystem::path path = std::filesystem::path(folder) / kClip;
  if (networks.audio) handle.default_clip = read_clip(path);
  if (networks.tts && !handle.runtime->model().prompt_cache()) {
    handle.voice_notice =
        "speaking in an empty voice: the model has no token2wav-gguf/prompt_cache.gguf; "
        "make a voice with omni-cpp voice, and give it to the session";
  } else if (networks.audio && !handle.default_clip) {
    handle.voice_notice =
        join_text("going on without the default voice's clip; to have it, put it at ",
                  path.string(), " as an uncompressed WAV file, or use omni_voice_from_clip");
  }
}

}  // namespace omni::capi

using namespace omni::capi;

omni_status omni_voice_load(const char* path, omni_voice** voice) {
  return create(voice, [&] {
    OMNI_NEED(path);
    return new omni_voice{read_voice(path)};
  });
}

omni_status omni_voice_from_clip(const float* samples, size_t count, int32_t rate,
                                 omni_voice** voice) {
  return create(voice, [&] { return new omni_voice{{.clip = to_audio(samples, count, rate)}}; });
}

void omni_voice_free(omni_voice* voice) { delete voice; }
