// A task is a coroutine that waits for work items and for other tasks. It calls no network and owns
// no thread or clock: the executor runs each item, when and where it likes, and resumes the task.
//
// GCC 12 mishandles temporaries inside a co_await expression, so what is awaited and its arguments
// are named first, unless they are trivial.
#pragma once

#include <coroutine>
#include <exception>
#include <utility>

namespace omni {

struct Work;

// Where a task and those that it waits for stand. `failure` is what its work threw, which is
// rethrown inside it.
struct Waiting {
  Work* work = nullptr;
  std::coroutine_handle<> resume;
  std::exception_ptr failure;
};

class [[nodiscard]] Task {
 public:
  struct promise_type;
  using Handle = std::coroutine_handle<promise_type>;

  struct promise_type {
    Waiting* waiting = nullptr;
    std::coroutine_handle<> parent = std::noop_coroutine();
    std::exception_ptr failure;

    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() { return {}; }
    void return_void() {}
    void unhandled_exception() { failure = std::current_exception(); }

    struct Return : std::suspend_always {
      std::coroutine_handle<> await_suspend(Handle self) noexcept { return self.promise().parent; }
    };
    Return final_suspend() noexcept { return {}; }

    struct AwaitWork : std::suspend_always {
      Waiting* waiting;
      Work* work;

      void await_suspend(Handle self) { *waiting = {work, self, nullptr}; }
      void await_resume() {
        if (waiting->failure) std::rethrow_exception(waiting->failure);
      }
    };
    AwaitWork await_transform(Work& work) { return {{}, waiting, &work}; }

    struct AwaitTask : std::suspend_always {
      Handle child;

      Handle await_suspend(Handle self) {
        child.promise().waiting = self.promise().waiting;
        child.promise().parent = self;
        return child;
      }
      void await_resume() {
        if (child.promise().failure) std::rethrow_exception(child.promise().failure);
      }
    };
    AwaitTask await_transform(const Task& task) { return {{}, task.handle_}; }
  };

  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  ~Task() {
    if (handle_) handle_.destroy();
  }

  // Makes this the outermost task. It begins at the first `waiting.resume()`.
  void start(Waiting& waiting) {
    handle_.promise().waiting = &waiting;
    waiting = {nullptr, handle_, nullptr};
  }
  bool done() const { return handle_.done(); }
  std::exception_ptr failure() const { return handle_.promise().failure; }

 private:
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

}  // namespace omni
