#include "session/runtime.h"

#include <algorithm>

#include "loader/memory_plan.h"

namespace omni {
namespace {

constexpr size_t kCachedVoices = 3;

}  // namespace

std::shared_ptr<const Flow::PreparedVoice> Runtime::prepare(
    const std::optional<VoicePrompt>& prompt, std::optional<int> wanted_steps,
    const StopRequest& stop, Client* client) {
  const Flow& flow = model_->flow();
  const GgufFile* cache = prompt ? nullptr : model_->prompt_cache();
  const int steps = cache ? Flow::cached_steps(*cache) : wanted_steps.value_or(Flow::kDefaultSteps);
  OMNI_CHECK(wanted_steps.value_or(steps) == steps, "flow_steps is ", *wanted_steps, ", but ",
             cache->path(), " was made for ", steps, "; leave flow_steps unset, or give a voice");
  const VoicePrompt& given = prompt.value_or(VoicePrompt());
  flow.check(given, steps);

  std::shared_ptr<const Flow::PreparedVoice> voice = find_voice(prompt, steps);
  const auto make = [&](Stream& s) {
    voice = find_voice(prompt, steps);  // which another session may have asked for just before
    if (voice) return;
    const int tokens = cache ? Flow::cached_tokens(*cache) : given.tokens.size();
    require_memory(Stage::kFlow, speech_bytes(*model_, tokens, steps).flow, "the voice",
                   "use a shorter voice or fewer flow steps");
    voice = cache ? flow.prepare(s, *cache) : flow.prepare(s, given, steps);
    const std::lock_guard lock(voices_mutex_);
    voices_.push_front({prompt, voice});
    if (voices_.size() > kCachedVoices) voices_.pop_back();
  };
  if (!voice) executor_->run(Stage::kFlow, make, stop, client);
  return voice;
}

void Runtime::require_memory(Stage stage, size_t bytes, std::string_view purpose,
                             std::string_view cure) {
  const Backend& backend = model_->backend(stage);
  if (&backend == &model_->backend(Stage::kFlow)) {
    size_t free = backend.free_bytes();
    while (bytes > free && evict_idle_voice(bytes - free)) free = backend.free_bytes();
    if (bytes <= free) return;
  }
  omni::require_memory(backend, bytes, purpose, cure);
}

std::shared_ptr<const Flow::PreparedVoice> Runtime::find_voice(
    const std::optional<VoicePrompt>& prompt, int steps) {
  const std::lock_guard lock(voices_mutex_);
  const auto found = std::ranges::find_if(voices_, [&](const CachedVoice& each) {
    return each.prompt == prompt && each.voice->steps() == steps;
  });
  if (found == voices_.end()) return nullptr;
  voices_.splice(voices_.begin(), voices_, found);
  return found->voice;
}

bool Runtime::evict_idle_voice(size_t needed_bytes) {
  const std::lock_guard lock(voices_mutex_);
  size_t idle_bytes = 0;
  auto oldest = voices_.end();
  for (auto each = voices_.begin(); each != voices_.end(); ++each) {
    if (each->voice.use_count() > 1) continue;
    idle_bytes += each->voice->arena.reserved_bytes();
    oldest = each;
  }
  if (idle_bytes < needed_bytes) return false;
  voices_.erase(oldest);
  return true;
}

// A list that another thread was changing at the fork is left as it lies, and replaced.
void Runtime::recover_from_fork() {
  if (!voices_mutex_.try_lock()) std::construct_at(&voices_);
  std::construct_at(&voices_mutex_);
}

}  // namespace omni
