#include "session/scheduler.h"

#include <algorithm>
#include <utility>

#include "session/shared_pass.h"

namespace omni {
namespace {

using namespace std::chrono_literals;
using Clock = Scheduler::Clock;

// After a pass, its callers are awaited for a quarter of its time, within these bounds. Otherwise
// two halves of a crowd would take turns for ever, and any gap between a live call's steps would
// let a slow op in.
constexpr Clock::duration kLeastPatience = 5ms, kMostPatience = 25ms;
// A live step lets others catch up with it only while it keeps this much time for itself.
constexpr Clock::duration kReserve = 500ms;
constexpr Clock::duration kPollInterval = 50ms;
// A long prompt among other replies goes in passes of about this time, and of whole tiles.
constexpr double kPassSeconds = 0.25;
constexpr int kTileRows = 32;

Clock::duration to_duration(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

}  // namespace

struct Scheduler::Step {
  Caller& caller;
  Stage stage;
  Work* work;  // null for a task that is not one item
  Task task;
  Deadline deadline;
  bool is_interruptible;
  std::atomic<bool> is_stopped = false;
  bool is_done = false;
  double seconds = 0;
  std::exception_ptr failure = nullptr;

  bool is_unwanted() const { return (is_stopped || caller.has_left_) && is_interruptible; }
  bool is_shareable() const { return work && can_share(*work, *work); }
  bool shares_with(const Step& other) const {
    return work && other.work && deadline.has_value() == other.deadline.has_value() &&
           can_share(*work, *other.work);
  }
};

Scheduler::Scheduler(std::shared_ptr<const Model> model)
    : model_(std::move(model)), thread_([this] {
        Lock lock(mutex_);
        serve(lock, false);
      }) {}

Scheduler::~Scheduler() {
  {
    Lock lock(mutex_);
    is_stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

Scheduler::Totals Scheduler::totals() const {
  const Lock lock(mutex_);
  return totals_;
}

int Scheduler::waiting_steps() const {
  const Lock lock(mutex_);
  return waiting_.size();
}

double Scheduler::submit(Caller& caller, Stage stage, Work* work, Task task,
                         const StopRequest& stop) {
  // An item that must not be stopped may still be overtaken, so the model is always to ask.
  const bool is_interruptible = !work || std::exchange(work->interruptible, true);
  Step step = {caller, stage, work, task, std::nullopt, is_interruptible, stop && stop()};
  if (step.is_unwanted()) throw Interrupted();
  Lock lock(mutex_);
  step.deadline = caller.deadline_;
  std::erase_if(expected_, [&](const Expected& each) { return each.caller == &caller; });
  waiting_.push_back(&step);
  live_waiting_ += step.deadline.has_value();
  changed_.notify_one();

  while (!step.is_done) {
    if (step.is_unwanted() && std::erase(waiting_, &step)) {
      live_waiting_ -= step.deadline.has_value();
      throw Interrupted();
    }
    if (caller.wake_.wait_for(lock, kPollInterval) == std::cv_status::timeout && stop) {
      lock.unlock();  // `stop` may take locks of its own, such as Python's
      if (stop()) step.is_stopped = true;
      lock.lock();
    }
  }
  if (step.failure) std::rethrow_exception(step.failure);
  return step.seconds;
}

void Scheduler::forget(const Caller& caller) {
  Lock lock(mutex_);
  if (std::erase_if(expected_, [&](const Expected& each) { return each.caller == &caller; }))
    changed_.notify_one();
}

void Scheduler::serve(Lock& lock, bool live_only) {
  while (!is_stopping_) {
    const Clock::time_point now = Clock::now();
    std::erase_if(expected_, [&](const Expected& each) { return each.until <= now; });
    Step* first = choose(live_only);
    if (const Clock::time_point until = hold_until(first); until > now) {
      changed_.wait_until(lock, until);
    } else if (first) {
      run_pass(lock, take_pass(*first));
    } else if (live_only) {
      return;
    } else {
      changed_.wait(lock);
    }
  }
}

Scheduler::Step* Scheduler::choose(bool live_only) const {
  const auto earliest = [&](const auto& qualifies) {
    Step* best = nullptr;
    for (Step* step : waiting_) {
      if (step->deadline && (!best || step->deadline < best->deadline) && qualifies(*step))
        best = step;
    }
    return best;
  };
  Step* first = earliest([](const Step&) { return true; });
  if (!first) return live_only || waiting_.empty() ? nullptr : waiting_.front();
  if (!first->is_shareable()) return first;

  // By deadline alone, each call would run to its end before the next began, and share nothing.
  const Clock::duration slack = *first->deadline - Clock::now() - kReserve;
  Step* straggler = earliest([&](const Step& step) {
    return step.stage <= first->stage && !step.shares_with(*first) &&
           to_duration(latest_live_seconds_[static_cast<int>(step.stage)]) < slack;
  });
  return straggler ? straggler : first;
}

Clock::time_point Scheduler::hold_until(const Step* first) const {
  const Deadline deadline = first ? first->deadline : std::nullopt;
  const bool is_shareable = first && first->is_shareable();
  Clock::time_point until;
  for (const Expected& each : expected_) {
    const bool is_more_urgent = each.deadline && (!deadline || each.deadline < deadline);
    const bool may_share = is_shareable && each.deadline.has_value() == deadline.has_value();
    if (is_more_urgent || may_share) until = std::max(until, each.until);
  }
  return until;
}

std::vector<Scheduler::Step*> Scheduler::take_pass(Step& first) {
  std::vector<Step*> steps = {&first};
  int rows = first.work ? shared_rows(*first.work) : 0;
  // Long prompts gain little from company, and the pass would outlast its bound.
  const int most = first.deadline || rows <= kFewRows ? kMaxSharedRows : 0;
  for (Step* step : waiting_) {
    if (step == &first || !step->shares_with(first) || rows + shared_rows(*step->work) > most)
      continue;
    rows += shared_rows(*step->work);
    steps.push_back(step);
  }
  for (Step* step : steps) std::erase(waiting_, step);
  if (first.deadline) live_waiting_ -= steps.size();
  return steps;
}

void Scheduler::run_pass(Lock& lock, const std::vector<Step*>& steps) {
  Step& first = *steps.front();
  // Asked between ops. Live work runs right here, and this pass goes on afterwards.
  Clock::duration paused = {};
  const StopRequest between_ops = [&] {
    if (!first.deadline && live_waiting_ > 0) {
      const Clock::time_point start = Clock::now();
      Lock again(mutex_);
      serve(again, true);
      paused += Clock::now() - start;
    }
    return std::ranges::all_of(steps, &Step::is_unwanted);
  };

  if (!first.deadline) is_running_other_work_ = true;
  lock.unlock();
  const Clock::time_point start = Clock::now();
  try {
    if (steps.size() == 1) {
      first.task(between_ops);
    } else {
      SharedPass pass(first.stage);
      for (Step* step : steps) pass.members.push_back({*step->work, step->failure});
      model_->run(pass, between_ops);
    }
  } catch (...) {
    for (Step* step : steps) step->failure = std::current_exception();
  }
  const Clock::duration taken = Clock::now() - start - paused;
  lock.lock();
  if (!first.deadline) is_running_other_work_ = false;

  const double seconds = std::chrono::duration<double>(taken).count();
  const int stage = static_cast<int>(first.stage);
  ++totals_[stage].passes;
  if (first.deadline) latest_live_seconds_[stage] = seconds;
  int rows = 0;
  for (const Step* step : steps) rows += step->work ? shared_rows(*step->work) : 0;
  if (first.stage == Stage::kPrefill && rows >= kTileRows && !first.failure)
    seconds_per_row_ = seconds / rows;

  const auto until = Clock::now() + std::clamp(taken / 4, kLeastPatience, kMostPatience);
  for (Step* step : steps) {
    step->seconds = rows > 0 ? seconds * shared_rows(*step->work) / rows : seconds;
    Total& total = totals_[static_cast<int>(step->stage)];
    total.seconds += step->seconds;
    ++total.steps;
    if (!step->failure) expected_.push_back({&step->caller, step->deadline, until});
    step->is_done = true;
    step->caller.wake_.notify_one();
  }
}

void Caller::set_deadline(std::optional<double> seconds) {
  scheduler_->forget(*this);
  Scheduler::Lock lock(scheduler_->mutex_);
  deadline_.reset();
  if (seconds) deadline_ = Clock::now() + to_duration(*seconds);
}

void Caller::leave() {
  has_left_ = true;
  scheduler_->forget(*this);  // whose lock keeps the notice from being missed
  wake_.notify_one();
}

double Caller::run(Work& work, const StopRequest& stop) {
  const auto task = [&](const StopRequest& between_ops) { model().run(work, between_ops); };
  return scheduler_->submit(*this, work.stage, &work, task, stop);
}

void Caller::perform(Stage stage, Scheduler::Task task, const StopRequest& stop) {
  scheduler_->submit(*this, stage, nullptr, task, stop);
}

int Caller::pass_rows(int usual) const {
  const Scheduler& scheduler = *scheduler_;
  Scheduler::Lock lock(scheduler.mutex_);
  const bool has_company =
      scheduler.is_running_other_work_ ||
      std::ssize(scheduler.waiting_) > scheduler.live_waiting_ ||
      std::ranges::any_of(scheduler.expected_, [&](const Scheduler::Expected& each) {
        return each.caller != this && !each.deadline;
      });
  if (deadline_ || !has_company || scheduler.seconds_per_row_ * usual <= kPassSeconds) return usual;
  return std::max<int>(1, kPassSeconds / scheduler.seconds_per_row_ / kTileRows) * kTileRows;
}

}  // namespace omni
