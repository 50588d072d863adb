// One thread that runs the work of many callers on one model.
//
// A step with a deadline is live. Live steps go first, the earliest deadline ahead, and overtake
// other work between two of its ops. The others go in the order of their arrival. Steps of either
// class that can share a pass over the weights do so.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <thread>

#include "session/model.h"

namespace omni {

class Caller;

class Scheduler {
 public:
  using Clock = std::chrono::steady_clock;
  using Task = FunctionRef<void(const StopRequest&)>;

  struct Total {
    double seconds = 0;
    int64_t passes = 0, steps = 0;
  };
  using Totals = std::array<Total, kStageNames.size()>;

  explicit Scheduler(std::shared_ptr<const Model> model);
  ~Scheduler();

  const Model& model() const { return *model_; }
  Totals totals() const;
  int waiting_steps() const;

 private:
  friend class Caller;
  using Lock = std::unique_lock<std::mutex>;
  using Deadline = std::optional<Clock::time_point>;
  struct Step;

  // A caller whose step has just ended, and whose next is likely to follow at once.
  struct Expected {
    const Caller* caller;
    Deadline deadline;
    Clock::time_point until;
  };

  double submit(Caller& caller, Stage stage, Work* work, Task task, const StopRequest& stop);
  void forget(const Caller& caller);

  // With `live_only`, it returns once no live step waits or is expected.
  void serve(Lock& lock, bool live_only);
  Step* choose(bool live_only) const;
  Clock::time_point hold_until(const Step* first) const;
  std::vector<Step*> take_pass(Step& first);
  void run_pass(Lock& lock, const std::vector<Step*>& steps);

  std::shared_ptr<const Model> model_;
  std::atomic<int> live_waiting_ = 0;
  mutable std::mutex mutex_;  // guards what follows, and each caller's deadline
  std::condition_variable changed_;
  std::vector<Step*> waiting_;  // in the order of arrival
  std::vector<Expected> expected_;
  Totals totals_;
  std::array<double, kStageNames.size()> latest_live_seconds_ = {};
  double seconds_per_row_ = 0;          // of the latest long pass of the decoder
  bool is_running_other_work_ = false;  // than live work
  bool is_stopping_ = false;
  std::thread thread_;
};

// One conversation's or request's way to the model. It has one step at a time.
class Caller {
 public:
  explicit Caller(std::shared_ptr<Scheduler> scheduler) : scheduler_(std::move(scheduler)) {}
  ~Caller() { scheduler_->forget(*this); }

  const Model& model() const { return scheduler_->model(); }

  // For the steps that follow, in seconds from now. Without one they are not live.
  void set_deadline(std::optional<double> seconds);
  // Interrupts the step under way and all later ones. Safe from any thread.
  void leave();

  // As Model::run, but `stop` is polled only now and then, and a shared pass's time is split.
  double run(Work& work, const StopRequest& stop = {});
  // For what is not one item. `task` must pass the request that it is given on to the model.
  void perform(Stage stage, Scheduler::Task task, const StopRequest& stop = {});

  // The most decoder rows for the next pass: fewer than `usual` if that would keep others waiting.
  int pass_rows(int usual) const;

 private:
  friend class Scheduler;

  std::shared_ptr<Scheduler> scheduler_;
  Scheduler::Deadline deadline_;
  std::atomic<bool> has_left_ = false;
  std::condition_variable wake_;
};

}  // namespace omni
