// The order in which the scheduler runs steps, seen with items that compute nothing.
#include <future>

#include "check.h"
#include "session/scheduler.h"

namespace {

using namespace omni;
using testing::check;

struct Script : Work {
  explicit Script(std::function<void(Stream&)> body) : Work(Stage::kVision), body(body) {}
  void run(const Networks&, Stream& s) override { body(s); }

  std::function<void(Stream&)> body;
};

void wait_until(FunctionRef<bool()> condition) {
  while (!condition()) std::this_thread::yield();
}

class Scene {
 public:
  explicit Scene(std::shared_ptr<const Model> model)
      : scheduler(std::make_shared<Scheduler>(model)) {}

  // The future tells whether the step was interrupted.
  std::future<bool> start(std::optional<double> deadline, std::function<void(Stream&)> body,
                          bool interruptible = true) {
    Caller& caller = callers.emplace_back(scheduler);
    caller.set_deadline(deadline);
    return std::async(std::launch::async, [=, &caller] {
      Script work(body);
      work.interruptible = interruptible;
      try {
        return caller.run(work), false;
      } catch (const Interrupted&) {
        return true;
      }
    });
  }

  // Returns once the step waits. When it runs, it notes its name.
  std::future<bool> queue(char name, std::optional<double> deadline, bool interruptible = true) {
    const int before = scheduler->waiting_steps();
    auto result = start(deadline, [=, this](Stream&) { order += name; }, interruptible);
    wait_until([&] { return scheduler->waiting_steps() > before; });
    return result;
  }

  // Returns once a step runs that lasts until `is_released`, with or without ops.
  std::future<bool> occupy(bool has_ops, bool interruptible = true) {
    auto result = start(
        {},
        [=, this](Stream& s) {
          const Tensor mine = s.upload_rows(std::vector{7.0f}, 1);
          is_occupied = true;
          wait_until([&] { return has_ops ? s.poll() : void(), is_released.load(); });
          order += s.download(mine).front() == 7 ? '.' : '!';
        },
        interruptible);
    wait_until([&] { return is_occupied.load(); });
    return result;
  }

  std::shared_ptr<Scheduler> scheduler;
  std::list<Caller> callers;
  std::atomic<bool> is_occupied = false, is_released = false;
  std::string order;
};

void test_order(std::shared_ptr<const Model> model) {
  Scene scene(model);
  std::array steps = {scene.occupy(false),    scene.queue('d', {}), scene.queue('c', 3000),
                      scene.queue('a', 1000), scene.queue('e', {}), scene.queue('b', 2000)};
  scene.is_released = true;
  for (auto& step : steps) step.wait();
  check(scene.order == ".abcde", "deadlines first, then by arrival: ", scene.order);
}

void test_overtaking(std::shared_ptr<const Model> model) {
  Scene scene(model);
  std::array steps = {scene.occupy(true, false), scene.queue('b', {})};
  scene
      .start(1,
             [&](Stream& s) {
               s.upload_rows(std::vector{0.0f}, 1);
               scene.order += 'a';
             })
      .wait();
  scene.is_released = true;
  for (auto& step : steps) step.wait();
  check(scene.order == "a.b", "only a live step overtakes, and harms nothing: ", scene.order);
}

void test_leaving(std::shared_ptr<const Model> model) {
  Scene scene(model);
  auto running = scene.occupy(true);
  auto waiting = scene.queue('a', {});
  scene.callers.back().leave();
  check(waiting.get(), "a waiting step leaves while another runs");
  auto needed = scene.queue('b', {}, false);
  scene.callers.back().leave();
  scene.callers.front().leave();
  check(running.get(), "a running step stops at its next op");
  check(!needed.get() && scene.order == "b", "only what must not stop has run: ", scene.order);
}

void test_failure(std::shared_ptr<const Model> model) {
  Scene scene(model);
  auto overtaken = scene.occupy(true);
  std::string message;
  try {
    scene.start(1, [](Stream&) { fail(Fault::kDevice, "broken"); }).get();
  } catch (const Error& error) {
    message = error.what();
  }
  scene.is_released = true;
  check(message == "broken" && !overtaken.get() && scene.order == ".",
        "a fault reaches its own caller alone");
}

}  // namespace

int main() {
  const auto model =
      std::make_shared<Model>(open_device("cpu", Precision::kFast, 1),
                              ModelOptions{.vision = false, .audio = false, .speech = false});
  for (int round = 0; round < 5; ++round) {
    for (const auto test : {test_order, test_overtaking, test_leaving, test_failure}) test(model);
  }
  return testing::finish();
}
