// Runs all the work on one model.
//
// A task is submitted, and becomes a job that can be polled and cancelled. Each stream has a worker
// thread, which takes batches from the stream's scheduler, runs them, and resumes their tasks. So a
// task goes from item to item, and from stream to stream, with no help from the thread that
// submitted it. Live work overtakes other work between two of its ops.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/fork.h"
#include "executor/scheduler.h"
#include "executor/task.h"

namespace omni {

class Executor;

// One request or call of an engine. Only the jobs of clients share passes, since in `fast` that may
// change a result in its last bits, and only they can be live.
class Client {
 public:
  explicit Client(std::shared_ptr<Executor> executor) : executor_(std::move(executor)) {}
  ~Client();

  Executor& executor() const { return *executor_; }

  // For the items that follow, in seconds from now. Without one they are not live.
  void set_deadline(std::optional<double> seconds);
  // Cancels its jobs, the later ones too. Safe from any thread.
  void cancel();

 private:
  friend class Executor;
  friend class Job;

  std::shared_ptr<Executor> executor_;
  Deadline deadline_;  // guarded by the executor's mutex
  std::atomic<bool> is_cancelled_ = false;
};

// A task that has been submitted. It is for one thread at a time.
class Job {
 public:
  // What happened up to the task's next item, or its end.
  struct Step {
    std::optional<Stage> stage;  // of the item that ran, if one did
    double stage_seconds = 0;    // its share of its pass
    double seconds = 0;          // since the step before, apart from any pause
  };
  // kReport goes on too, but first lets `poll` return.
  enum Next { kGoOn, kReport, kPause };

  struct Options {
    Client* client = nullptr;
    const std::atomic<bool>* interrupt = nullptr;  // acts as `cancel` while it is set
    std::function<Next(const Step&)> after_step;   // on whichever thread resumed the task
  };

  // Stops the task where it is, once the item under way has stopped.
  ~Job();

  // Waits until the job pauses, reports or ends, and returns false if `patience` ran out first.
  bool poll(Clock::duration patience);
  // Polls until then. The job is cancelled once `stop` says so.
  void wait(const StopRequest& stop);
  // Each interruptible item from now on throws Interrupted within the task, which may still finish.
  void cancel() { is_cancelled_ = true; }

  // Returns once the item under way has ended, and the job has paused or ended.
  void pause();
  void resume();

  bool is_done() const { return state_ == kDone; }
  // Of a job that is done.
  std::exception_ptr failure() const { return late_failure_ ? late_failure_ : task_.failure(); }
  // While this is held, the task's own code and `after_step` do not run.
  std::unique_lock<std::mutex> hold() { return std::unique_lock(step_mutex_); }

 private:
  friend class Executor;
  enum State { kActive, kPaused, kDone };

  Job(Executor& executor, Task task, Options options);

  // Whether the item that the task waits for should not run, or not run on.
  bool is_unwanted() const;
  // Resumes the task after its item, and returns once it waits for a worker, pauses or ends.
  void advance(Step step);
  // Returns false if the item has failed instead, or needs no worker.
  bool enqueue();

  Executor& executor_;
  const Options options_;
  Waiting waiting_;
  Task task_;
  std::exception_ptr late_failure_;  // of `after_step`
  Clock::time_point step_start_ = Clock::now();
  std::mutex step_mutex_;
  std::atomic<bool> is_cancelled_ = false;

  // These change only under the executor's mutex.
  std::atomic<State> state_ = kActive;
  bool has_report_ = false, must_pause_ = false;
  int fork_count_ = 0;  // the executor's, when the job last became active
  std::condition_variable changed_;
};

class Executor {
 public:
  struct Total {
    double seconds = 0;
    int64_t passes = 0, steps = 0;  // a pass of a batch has a step for each item
  };
  using Totals = std::array<Total, kStageNames.size()>;

  explicit Executor(std::shared_ptr<const Model> model);
  // No job may be left.
  ~Executor();

  const Model& model() const { return *model_; }

  // The task runs on the calling thread as far as its first item.
  std::unique_ptr<Job> submit(Task task, Job::Options options = {});

  // Each submits, waits for the end, and throws what the task threw.
  void run(Task task, const StopRequest& stop = {}, Client* client = nullptr);
  void run(Work& work, const StopRequest& stop = {}, Client* client = nullptr);
  void run(Stage stage, FunctionRef<void(Stream&)> function, const StopRequest& stop = {},
           Client* client = nullptr);

  Totals totals() const;
  int waiting_steps() const;

 private:
  friend class Client;
  friend class Job;
  using Lock = std::unique_lock<std::mutex>;

  struct Worker {
    std::unique_ptr<Stream> stream;
    Scheduler scheduler;
    std::atomic<bool> has_live = false;  // read between ops, without the mutex
    int depth = 0;                       // of the passes under way, each within the one before
    std::condition_variable changed;
    std::thread thread;  // started by the first item
  };

  // These need the mutex.
  void enqueue(Job& job);
  bool is_waiting(const Job& job) const;
  bool dequeue(const Job& job);
  void forget(const Client& client);
  // With `live_only`, it returns once no live item waits or is expected.
  void serve(Worker& worker, Lock& lock, bool live_only);
  void serve_batch(Worker& worker, Lock& lock, const Batch& batch);

  // Returns the time taken, without that of any work that overtook it.
  Clock::duration run_batch(Worker& worker, const Batch& batch);
  void recover_from_fork();

  std::shared_ptr<const Model> model_;
  mutable std::mutex mutex_;
  std::array<Worker, kStreamCount> workers_;
  Totals totals_;
  bool is_stopping_ = false;
  int fork_count_ = 0;
  AfterFork after_fork_{[this] { recover_from_fork(); }};
};

}  // namespace omni
