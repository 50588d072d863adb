#include "session/stages.h"

#include "executor/encode.h"
#include "executor/speak.h"
#include "prompt/prompt.h"

namespace omni {
namespace {

constexpr int kUtteranceSteps = 10;
constexpr size_t kMaxUtteranceTokens = 120 * 25;

}  // namespace

std::vector<float> encode_tokens(Runtime& runtime, std::span<const InputToken> tokens, int width,
                                 const StopRequest& stop, Client* client) {
  std::vector<float> values;
  for (const InputToken& token : tokens) {
    if (!token.media->embeddings) {
      Encode work(*token.media);
      runtime.executor().run(work, stop, client);
    }
    std::ranges::copy(token.embedding(width), std::back_inserter(values));
  }
  return values;
}

std::vector<float> encode_image(Runtime& runtime, const ImagePart& image, const StopRequest& stop) {
  const Model& model = runtime.model();
  const Sight sight = model.sight();
  const SlicePlan plan = plan_image(sight, image, sight.rule.max_slices);
  return encode_tokens(runtime, image_tokens(sight, image, plan), model.vision().output_width(),
                       stop);
}

std::vector<float> encode_audio(Runtime& runtime, const AudioPart& audio, const StopRequest& stop) {
  const Model& model = runtime.model();
  const int width = model.audio().output_width();
  return encode_tokens(runtime, clip_tokens(std::vector<Part>{audio}, {}), width, stop);
}

std::vector<float> vocode_windows(Runtime& runtime, const Tokens& tokens,
                                  std::span<const int> sizes, const Flow::PreparedVoice& voice,
                                  uint32_t seed, const StopRequest& stop) {
  const Model& model = runtime.model();
  Arena arena(model.backend(Stage::kFlow));
  Flow::State flow = model.flow().make_state(arena, voice.prompt_tokens, voice.steps());
  Vocoder::State vocoder;
  std::vector<float> samples;
  auto start = tokens.begin();
  for (const int& size : sizes) {
    OMNI_CHECK(size >= 0 && size <= tokens.end() - start,
               "the windows need more tokens than there are");
    MakeMel mel(voice, flow);
    mel.tokens.assign(start, start + size);
    mel.first = &size == &sizes.front();
    mel.final = &size == &sizes.back();
    mel.seed = seed;
    runtime.executor().run(mel, stop);
    MakeWave wave(mel, vocoder);
    runtime.executor().run(wave, stop);
    samples.insert(samples.end(), wave.samples.begin(), wave.samples.end());
    if (!mel.final) start += size - Conformer::kLookAhead;
  }
  return samples;
}

std::vector<float> vocode(Runtime& runtime, const Tokens& tokens,
                          const std::optional<VoicePrompt>& prompt, uint32_t seed,
                          std::optional<int> steps, const StopRequest& stop) {
  const Model& model = runtime.model();
  model.flow().check(tokens);
  if (tokens.empty()) return {};
  if (!prompt && model.prompt_cache()) {
    std::vector<int> sizes;
    int left = tokens.size();
    for (; left >= Flow::kWindowTokens; left -= Flow::kWindowTokens - Conformer::kLookAhead)
      sizes.push_back(Flow::kWindowTokens);
    sizes.push_back(left);
    return vocode_windows(runtime, tokens, sizes, *runtime.prepare(prompt, steps, stop), seed,
                          stop);
  }

  OMNI_CHECK(tokens.size() <= kMaxUtteranceTokens, "an utterance of ", tokens.size(),
             " speech tokens is too long; cut it into parts of at most ", kMaxUtteranceTokens);
  std::vector<float> samples;
  runtime.executor().run(
      Stage::kFlow,
      [&](Stream& s) {
        const std::vector<float> mel = s.download(model.flow().utterance(
            s, prompt.value_or(VoicePrompt()), steps.value_or(kUtteranceSteps), tokens, seed));
        Vocoder::State state;
        model.vocoder().window(s, state, mel, true, seed, samples);
      },
      stop);
  return samples;
}

}  // namespace omni
