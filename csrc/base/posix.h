// The POSIX calls that the runtime makes. On Windows, windows.cpp supplies those that MinGW lacks,
// as far as they are used.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#ifndef _WIN32

#include <dlfcn.h>
#include <sys/mman.h>

#else

#include <cstddef>

namespace omni {

inline constexpr int O_CLOEXEC = O_NOINHERIT, O_NONBLOCK = 0;
inline constexpr int PROT_READ = 1, PROT_WRITE = 2, MAP_PRIVATE = 0, MAP_ANONYMOUS = 1;
inline constexpr int MADV_DONTNEED = 0, _SC_PHYS_PAGES = 0, RTLD_NOW = 0, RTLD_LOCAL = 0;
inline constexpr void* MAP_FAILED = nullptr;

// Zeroed pages, or a whole file for reading.
void* mmap(void*, size_t bytes, int, int flags, int descriptor, int);
void munmap(void* start, size_t);
void madvise(void* start, size_t bytes, int);
inline int getpagesize() { return 4096; }
// The pages that are free, which is more to the point than all of them.
size_t sysconf(int);
int fsync(int descriptor);

// No library opens, since the CUDA module is built only for Linux.
struct Dl_info {
  const char* dli_fname;
};
inline void dladdr(void*, Dl_info*) {}
inline void* dlopen(const void*, int) { return nullptr; }
inline void* dlsym(void*, const char*) { return nullptr; }
inline const char* dlerror() { return "CUDA is not supported on Windows"; }

}  // namespace omni

#endif
