// A stack of its own for a function, and the switch from one such to another.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace omni::cuda::emulator {

#ifdef __x86_64__

// swapcontext makes a system call, and takes fifty times as long.
extern "C" [[gnu::visibility("hidden")]] void omni_switch_stacks(void** from, void* to);

class Fiber {
 public:
  // `entry` must never return.
  void start(std::span<std::byte> stack, void (*entry)()) {
    constexpr int kSavedRegisters = 6;
    void** top = reinterpret_cast<void**>(stack.data() + stack.size());
    top[-1] = nullptr;  // where a call would have left its return address
    top[-2] = reinterpret_cast<void*>(entry);
    top_ = top - 2 - kSavedRegisters;
  }
  void switch_to(Fiber& other) { omni_switch_stacks(&top_, other.top_); }

 private:
  void* top_ = nullptr;
};

#else

class Fiber {
 public:
  void start(std::span<std::byte> stack, void (*entry)()) {
    getcontext(&context_);
    context_.uc_stack.ss_sp = stack.data();
    context_.uc_stack.ss_size = stack.size();
    makecontext(&context_, entry, 0);
  }
  void switch_to(Fiber& other) { swapcontext(&context_, &other.context_); }

 private:
  ucontext_t context_;
};

#endif

}  // namespace omni::cuda::emulator
