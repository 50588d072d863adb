#include "executor/scheduler.h"

#include <algorithm>
#include <bit>

namespace omni {
namespace {

using namespace std::chrono_literals;

// A client whose job has stopped is awaited for a quarter of the last pass's time, within these
// bounds. Otherwise two halves of a crowd would take turns for ever, and any gap between a live
// call's jobs would let a slow op in.
constexpr Clock::duration kLeastPatience = 5ms, kMostPatience = 25ms;
// A live item lets others catch up with it only while it keeps this much time for itself.
constexpr Clock::duration kReserve = 500ms;
// While other work waits, prompts get about this much of a pass, in whole tiles of tokens.
constexpr double kPromptSeconds = 0.25;
constexpr int kTileTokens = 32;

}  // namespace

int Batch::size() const {
  int total = 0;
  for (const Entry& entry : entries()) total += entry.work->size();
  return total;
}

void Scheduler::add(const Entry& entry) {
  // Two passes may be under way, one overtaking the other, and each of their items may be expected.
  expected_.reserve(std::bit_ceil(expected_.size() + waiting_.size() + 2 * kMaxPassTokens + 1));
  waiting_.push_back(entry);
}

bool Scheduler::remove(const Job& job) {
  return std::erase_if(waiting_, [&](const Entry& entry) { return entry.job == &job; });
}

bool Scheduler::has(const Job& job) const {
  return std::ranges::count(waiting_, &job, &Entry::job) > 0;
}

bool Scheduler::has_live() const {
  return std::ranges::any_of(waiting_, [](const Entry& each) { return each.deadline.has_value(); });
}

void Scheduler::expect(const Entry& entry, Clock::duration pass) {
  const Clock::duration patience = std::clamp(pass / 4, kLeastPatience, kMostPatience);
  if (entry.client) expected_.push_back({entry.client, entry.deadline, Clock::now() + patience});
}

void Scheduler::forget(const Client& client) {
  std::erase_if(expected_, [&](const Expected& each) { return each.client == &client; });
}

Scheduler::Decision Scheduler::decide(bool live_only) {
  const Clock::time_point now = Clock::now();
  std::erase_if(expected_, [&](const Expected& each) { return each.until <= now; });
  const Entry* first = choose(live_only);
  if (const Clock::time_point until = hold_until(first); until > now) return {{}, until};
  return {first ? take_batch(*first) : Batch()};
}

void Scheduler::record(const Batch& batch, double seconds) {
  const Stage stage = batch.first().work->stage;
  if (batch.first().deadline) latest_live_seconds_[static_cast<int>(stage)] = seconds;
  const bool is_decoder = stage == Stage::kPrefill || stage == Stage::kDecode;
  if (is_decoder && batch.size() >= kTileTokens) seconds_per_token_ = seconds / batch.size();
}

const Entry* Scheduler::choose(bool live_only) const {
  const auto earliest = [&](const auto& qualifies) {
    const Entry* best = nullptr;
    for (const Entry& each : waiting_) {
      if (each.deadline && (!best || each.deadline < best->deadline) && qualifies(each))
        best = &each;
    }
    return best;
  };
  const Entry* first = earliest([](const Entry&) { return true; });
  if (!first) return live_only || waiting_.empty() ? nullptr : &waiting_.front();
  if (!first->can_batch()) return first;

  // By deadline alone, each call would run to its end before the next began, and share nothing.
  const std::chrono::duration<double> slack = *first->deadline - Clock::now() - kReserve;
  const Entry* straggler = earliest([&](const Entry& each) {
    return each.work->stage <= first->work->stage && !each.batches_with(*first) &&
           latest_live_seconds_[static_cast<int>(each.work->stage)] < slack.count();
  });
  return straggler ? straggler : first;
}

Clock::time_point Scheduler::hold_until(const Entry* first) const {
  const Deadline deadline = first ? first->deadline : std::nullopt;
  const bool can_batch = first && first->can_batch();
  Clock::time_point until;
  for (const Expected& each : expected_) {
    const bool is_more_urgent = each.deadline && (!deadline || each.deadline < deadline);
    const bool may_share = can_batch && each.deadline.has_value() == deadline.has_value();
    if (is_more_urgent || may_share) until = std::max(until, each.until);
  }
  return until;
}

// The most tokens of prompts in the pass that `first` leads.
int Scheduler::prompt_budget(const Entry& first) const {
  const bool has_company = std::ranges::any_of(
      waiting_, [&](const Entry& each) { return each.job != first.job && !each.deadline; });
  if (first.deadline || !has_company || seconds_per_token_ * kMaxPassTokens <= kPromptSeconds)
    return kMaxPassTokens;
  return std::max<int>(1, kPromptSeconds / seconds_per_token_ / kTileTokens) * kTileTokens;
}

Batch Scheduler::take_batch(Entry first) {
  Batch batch = {{first}, 1};
  if (first.can_batch()) {
    int budget = prompt_budget(first), room = kMaxPassTokens;
    // Takes as much of an item as fits, and returns whether that is anything.
    const auto fit = [&](const Entry& entry) {
      Work& work = *entry.work;
      const bool is_prompt = work.size() > 1;
      const int most = is_prompt ? std::min(budget, room) : room;
      // A live item is not cut, since its deadline is for the whole.
      if (most < (entry.deadline ? work.size() : 1)) return false;
      work.shorten(most);
      room -= work.size();
      if (is_prompt) budget -= work.size();
      return true;
    };
    fit(first);
    // Single tokens come first, so that no prompt keeps a reply that is under way out of a pass.
    for (const bool prompts : {false, true}) {
      for (const Entry& each : waiting_) {
        if (each.job != first.job && (each.work->size() > 1) == prompts &&
            each.batches_with(first) && fit(each)) {
          batch.places[batch.count++] = each;
        }
      }
    }
  }
  for (const Entry& each : batch.entries()) remove(*each.job);
  return batch;
}

}  // namespace omni
