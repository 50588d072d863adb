// What all the sessions of one model share: its weights, its executor and its prepared voices.
// The C API and the Python bindings start from this.
#pragma once

#include <list>

#include "executor/executor.h"

namespace omni {

class Runtime {
 public:
  explicit Runtime(std::shared_ptr<const Model> model)
      : model_(std::move(model)), executor_(std::make_shared<Executor>(model_)) {}

  const Model& model() const { return *model_; }
  Executor& executor() const { return *executor_; }
  std::shared_ptr<Client> open_client() const { return std::make_shared<Client>(executor_); }

  // Without a prompt, it is the model's prompt cache, or else an empty voice. The latest few are
  // kept, since one costs about as much as six seconds of speech.
  std::shared_ptr<const Flow::PreparedVoice> prepare(const std::optional<VoicePrompt>& prompt,
                                                     std::optional<int> steps,
                                                     const StopRequest& stop = {},
                                                     Client* client = nullptr);

  // Throws Fault::kDevice unless the stage's backend has this much free, after evicting the voices
  // that no session holds if that helps.
  void require_memory(Stage stage, size_t bytes, std::string_view purpose, std::string_view cure);

 private:
  struct CachedVoice {
    std::optional<VoicePrompt> prompt;
    std::shared_ptr<const Flow::PreparedVoice> voice;
  };

  std::shared_ptr<const Flow::PreparedVoice> find_voice(const std::optional<VoicePrompt>& prompt,
                                                        int steps);
  // Evicts the least recently used voice that no session holds. Returns false, and evicts nothing,
  // if evicting every idle voice would still free less than `needed_bytes`.
  bool evict_idle_voice(size_t needed_bytes);
  void recover_from_fork();

  std::shared_ptr<const Model> model_;
  std::shared_ptr<Executor> executor_;
  std::mutex voices_mutex_;
  std::list<CachedVoice> voices_;  // the latest first
  AfterFork after_fork_{[this] { recover_from_fork(); }};
};

}  // namespace omni
