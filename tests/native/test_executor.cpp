// The order in which the executor runs items and joins them, seen with items that compute nothing.
#include <list>

#include "check.h"
#include "executor/executor.h"

namespace {

using namespace omni;
using testing::check;
using Body = std::function<void(Stream&)>;

void wait_until(FunctionRef<bool()> condition) {
  while (!condition()) std::this_thread::yield();
}

Task script(Body body, bool interruptible) {
  StreamCall work(Stage::kVision, body);
  work.interruptible = interruptible;
  co_await work;
}

// Notes each pass as its items' names and sizes, such as "[a1 b7]".
struct Prompt : Work {
  Prompt(std::string& log, char name, int tokens, int64_t shape)
      : Work(Stage::kPrefill), log(log), name(name), tokens(tokens), shape(shape) {}

  static void run_together(const Model&, Stream&, std::span<Work* const> items) {
    for (Work* const& item : items) {
      const auto& self = static_cast<Prompt&>(*item);
      self.log += join_text(&item == &items.front() ? "[" : " ", self.name, self.tokens,
                            &item == &items.back() ? "]" : "");
      if (self.name == '!') item->failure = std::make_exception_ptr(Error(Fault::kModel, "own"));
    }
  }
  void run(const Model& model, Stream& s) override {
    Work* const self = this;
    run_together(model, s, {&self, 1});
  }
  BatchKey batch_key() const override { return {run_together, shape}; }
  int size() const override { return tokens; }
  void shorten(int count) override { tokens = std::min(tokens, count); }

  std::string& log;
  char name;
  int tokens;
  int64_t shape;
};

Task feed(std::string& log, char name, int tokens, int64_t shape = 0) {
  while (tokens > 0) {
    Prompt work(log, name, tokens, shape);
    co_await work;
    tokens -= work.tokens;
  }
}

// Waits for the job's end, and tells how it ended.
std::string outcome(Job& job) {
  while (!job.is_done()) job.wait({});
  try {
    if (job.failure()) std::rethrow_exception(job.failure());
    return "done";
  } catch (const Interrupted&) {
    return "interrupted";
  } catch (const Error& error) {
    return error.what();
  }
}

class Scene {
 public:
  explicit Scene(std::shared_ptr<const Model> model)
      : executor(std::make_shared<Executor>(model)) {}

  Job& submit(Task task, std::optional<double> deadline = {}) {
    Client& client = clients.emplace_back(executor);
    client.set_deadline(deadline);
    return *jobs.emplace_back(executor->submit(std::move(task), {&client}));
  }

  // When its item runs, it notes its name.
  Job& queue(char name, std::optional<double> deadline, bool interruptible = true) {
    return submit(script([=, this](Stream&) { order += name; }, interruptible), deadline);
  }

  // Returns once an item runs that lasts until `is_released`, with or without ops.
  Job& occupy(bool has_ops, bool interruptible = true) {
    const Body body = [=, this](Stream& s) {
      const Tensor mine = s.upload_rows(std::vector{7.0f}, 1);
      is_occupied = true;
      wait_until([&] { return has_ops ? s.poll() : void(), is_released.load(); });
      order += s.download(mine).front() == 7 ? '.' : '?';
    };
    Job& job = submit(script(body, interruptible));
    wait_until([&] { return is_occupied.load(); });
    return job;
  }

  const std::string& finish() {
    is_released = true;
    for (const auto& job : jobs) outcome(*job);
    return order;
  }

  std::atomic<bool> is_occupied = false, is_released = false;
  std::string order;
  std::shared_ptr<Executor> executor;
  std::list<Client> clients;
  std::list<std::unique_ptr<Job>> jobs;
};

void test_order(Scene& scene) {
  scene.occupy(false);
  scene.queue('d', {}), scene.queue('c', 3000), scene.queue('a', 1000);
  scene.queue('e', {}), scene.queue('b', 2000);
  check(scene.finish() == ".abcde", "deadlines first, then by arrival: ", scene.order);
}

void test_overtaking(Scene& scene) {
  scene.occupy(true, false);
  scene.queue('b', {});
  const Body live = [&](Stream& s) {
    s.upload_rows(std::vector{0.0f}, 1);
    scene.order += 'a';
  };
  outcome(scene.submit(script(live, true), 1));
  check(scene.finish() == "a.b", "only a live item overtakes, and harms nothing: ", scene.order);
}

void test_cancelling(Scene& scene) {
  Job& running = scene.occupy(true);
  Job& waiting = scene.queue('a', {});
  check(!waiting.poll(std::chrono::milliseconds(1)), "a poll gives up");
  waiting.cancel();
  check(outcome(waiting) == "interrupted", "a waiting item leaves while another runs");
  Job& needed = scene.queue('b', {}, false);
  needed.cancel();
  scene.clients.front().cancel();
  check(outcome(running) == "interrupted", "a running item stops at its next op");
  check(outcome(needed) == "done" && scene.order == "b",
        "only what must not stop has run: ", scene.order);
}

void test_destroying(Scene& scene) {
  scene.occupy(true);
  scene.queue('a', {});
  scene.jobs.pop_back();
  scene.jobs.pop_back();
  scene.queue('b', {});
  check(scene.finish() == "b", "a job that is destroyed is gone, running or not: ", scene.order);
}

void test_failure(Scene& scene) {
  Job& overtaken = scene.occupy(true);
  Job& broken = scene.submit(script([](Stream&) { fail(Fault::kDevice, "broken"); }, true), 1);
  check(outcome(broken) == "broken" && scene.finish() == "." && outcome(overtaken) == "done",
        "a fault reaches its own job alone");
}

void test_ragged_batches(Scene& scene) {
  scene.occupy(false);
  std::string& log = scene.order;
  scene.submit(feed(log, 'a', 100)), scene.submit(feed(log, 'b', 250));
  scene.submit(feed(log, 'c', 1)), scene.submit(feed(log, 'd', 5, 1));
  Job& faulty = scene.submit(feed(log, '!', 1));
  scene.jobs.push_back(scene.executor->submit(feed(log, 'e', 2)));
  check(scene.finish() == ".[a100 c1 !1 b186][d5][e2][b64]",
        "a pass is filled with items of one key, if they have clients: ", log);
  check(std::ranges::all_of(
            scene.jobs,
            [&](auto& job) { return outcome(*job) == (job.get() == &faulty ? "own" : "done"); }),
        "an item's own fault spares the rest of its batch");
}

void test_live_batches(Scene& scene) {
  scene.occupy(false);
  std::string& log = scene.order;
  scene.submit(feed(log, 'a', 1)), scene.submit(feed(log, 'b', 200), 0.1);
  scene.submit(feed(log, 'c', 100), 0.2), scene.submit(feed(log, 'd', 13), 0.3);
  check(scene.finish() == ".[b200 d13][c100][a1]", "live items go whole, and apart: ", log);
}

void test_pausing(Scene& scene) {
  const auto twice = [](std::string& log) -> Task {
    const Task first = feed(log, 'a', 1), second = feed(log, 'b', 1);
    co_await first;
    co_await second;
  };
  const auto job = scene.executor->submit(
      twice(scene.order), {.after_step = [](const Job::Step&) { return Job::kPause; }});
  for (const char* expected : {"", "[a1]", "[a1][b1]"}) {
    job->wait({});
    check(scene.order == expected, "a job takes a step each time it is resumed: ", scene.order);
    job->resume();
  }
  check(job->is_done(), "and then it is done");
}

}  // namespace

int main() {
  const auto model =
      std::make_shared<Model>(open_device("cpu", Precision::kFast, 1),
                              ModelOptions{.vision = false, .audio = false, .speech = false});
  for (int round = 0; round < 5; ++round) {
    for (const auto test : {test_order, test_overtaking, test_cancelling, test_destroying,
                            test_failure, test_ragged_batches, test_live_batches, test_pausing}) {
      Scene scene(model);
      test(scene);
    }
  }
  return testing::finish();
}
