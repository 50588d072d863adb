// A loaded model: the weights that all its sessions share, and the executor of their work.
#pragma once

#include <functional>
#include <list>
#include <mutex>

#include "session/markers.h"
#include "session/work.h"

namespace omni {

struct ModelOptions {
  std::string folder;   // of the published layout
  std::string decoder;  // its file; empty leaves the decoder out
  bool vision = true;   // a text-only decoder has none of these three
  bool audio = true;
  bool speech = true;
  bool eight_bit_cache = false;  // for the decoder's keys and values
};

using StopRequest = std::function<bool()>;

class Model {
 public:
  Model(std::shared_ptr<Backend> backend, const ModelOptions& options,
        const StopRequest& stop = {});

  Backend& backend() const { return *backend_; }
  const Networks& networks() const { return networks_; }
  // Tells one decoder's weights from another's.
  uint64_t fingerprint() const { return fingerprint_; }
  bool has_prompt_cache() const { return prompt_cache_ != nullptr; }

  // Each throws if that part is not loaded.
  const Tokenizer& tokenizer() const;
  const Markers& markers() const;
  const Decoder& decoder() const;
  const VisionEncoder& vision() const;
  const AudioEncoder& audio() const;
  const SpeechDecoder& tts() const;
  const Flow& flow() const;

  // Runs one item, for a caller on any thread, and returns its time in seconds.
  // Throws Interrupted if the item allows that and `stop` says so. `stop` may itself run other
  // work, which gets a stream of its own: that is how one item overtakes another.
  double run(Work& work, const StopRequest& stop = {}) const;
  void with_stream(FunctionRef<void(Stream&)> task, const StopRequest& stop = {}) const;

  // The latest few are kept, since one costs about as much as six seconds of speech.
  std::shared_ptr<const Flow::Voice> prepare(const std::optional<VoicePrompt>& prompt,
                                             std::optional<int> steps,
                                             const StopRequest& stop = {}) const;

  // Throws Fault::kDevice unless the backend has this much free.
  void require_memory(size_t bytes, std::string_view purpose, std::string_view cure) const;

 private:
  struct PreparedVoice {
    std::optional<VoicePrompt> prompt;
    std::shared_ptr<const Flow::Voice> voice;
  };

  void read_vocabulary(const GgufFile& file);
  void require_part(const void* part, const char* name) const;

  std::shared_ptr<Backend> backend_;
  Arena weights_;
  std::list<GgufFile> files_;
  const GgufFile* prompt_cache_ = nullptr;
  uint64_t fingerprint_ = 0;
  std::optional<Tokenizer> tokenizer_;
  std::optional<Markers> markers_;
  Networks networks_;

  mutable std::recursive_mutex mutex_;  // guards what follows
  std::unique_ptr<Stream> stream_;
  mutable std::unique_ptr<Stream> inner_stream_;  // for work that `stop` runs
  mutable bool is_running_ = false;
  mutable std::list<PreparedVoice> voices_;
};

}  // namespace omni
