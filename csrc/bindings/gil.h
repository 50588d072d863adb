// Working without the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <thread>

namespace omni::bindings {

// As gil_scoped_release, but safe on a daemon thread. Once the interpreter is exiting, it ends any
// such thread that asks for the GIL by unwinding its stack, and C++ would abort at the first
// destructor. The thread sleeps instead, until the process is gone.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() { take_back(state_); }

 private:
  struct Parking {
    bool is_needed = true;
    ~Parking() {
      while (is_needed) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  };

  [[gnu::noinline]] static void take_back(PyThreadState* state) {
    Parking parking;
    PyEval_RestoreThread(state);
    parking.is_needed = false;
  }

  PyThreadState* state_;
};

// Only this one runs signal handlers.
inline bool is_main_thread() {
  const auto main = pybind11::module_::import("threading").attr("main_thread")();
  return main.attr("ident").cast<unsigned long>() == PyThread_get_thread_ident();
}

}  // namespace omni::bindings
