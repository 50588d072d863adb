// What was typed and what the model said, with times.
#pragma once

#include <chrono>

#include "session/archive.h"
#include "session/events.h"

namespace omni {

struct Utterance {
  Role role;
  std::string text;
  double start, end;  // seconds

  void fields(Archive& archive) { archive(role, text, start, end); }
};

class Transcript {
 public:
  // In duplex, time is counted in units. Otherwise it is the time since the conversation began.
  explicit Transcript(bool counts_units = false) : counts_units_(counts_units) {}

  void add(const Message& message);
  void begin_reply() { ++replies_; }
  void add(const Event& event);

  const std::vector<Utterance>& utterances() const { return utterances_; }
  void fields(Archive& archive);

 private:
  using Clock = std::chrono::steady_clock;

  double now() const;

  bool counts_units_;
  int64_t replies_ = 0;
  Clock::time_point opened_ = Clock::now();
  double earlier_seconds_ = 0;  // before the session was saved
  std::vector<Utterance> utterances_;
  std::optional<uint64_t> open_turn_;  // the utterance that more text joins
};

}  // namespace omni
