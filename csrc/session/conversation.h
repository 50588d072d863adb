// What the three modes have in common.
#pragma once

#include <any>

#include "session/context.h"
#include "session/speaker.h"

namespace omni {

// The part of a session that outlasts a change of mode.
struct SessionState {
  const Model& model;
  SessionOptions options;
  Context context;
  std::unique_ptr<Speaker> speaker;  // once something is to be spoken
  std::deque<Event> events;
  TextRandom random;
  Tokens chosen;  // by the latest reply

  bool speaks() const { return options.speak.value_or(options.mode == Mode::kDuplex); }
  void end_turn(EndReason reason) { events.push_back({.kind = Event::kTurnEnd, .reason = reason}); }
};

// One reply's options, decided.
struct Request {
  ReplyOptions options;
  Settings settings;
  bool speak;
};

class Conversation {
 public:
  virtual ~Conversation() = default;

  // Each of these three throws for bad input before it waits for anything or changes anything.
  virtual Steps prefill(const Message& message) = 0;
  virtual Steps generate(const Request& request) = 0;
  virtual Steps remember(const std::string& note) = 0;

  // An interruption that came between replies.
  virtual void yield_turn() {}

  virtual void fields(Archive& archive) = 0;
  virtual std::any snapshot() const = 0;
  virtual void restore(const std::any& snapshot) = 0;
};

std::unique_ptr<Conversation> make_chat(SessionState& shared);
std::unique_ptr<Conversation> make_streaming(SessionState& shared);
std::unique_ptr<Conversation> make_duplex(SessionState& shared);

}  // namespace omni
