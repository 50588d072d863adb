#ifdef _WIN32

#include <io.h>
#include <windows.h>

#include <cerrno>

#include "base/posix.h"

namespace omni {

void* mmap(void*, size_t bytes, int, int flags, int descriptor, int) {
  void* start = nullptr;
  if (flags & MAP_ANONYMOUS) {
    start = VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  } else if (HANDLE mapping =
                 CreateFileMappingW(reinterpret_cast<HANDLE>(_get_osfhandle(descriptor)), nullptr,
                                    PAGE_READONLY, 0, 0, nullptr)) {
    start = MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, bytes);
    CloseHandle(mapping);
  }
  if (!start) errno = ENOMEM;
  return start;
}

void munmap(void* start, size_t) {
  if (!UnmapViewOfFile(start)) VirtualFree(start, 0, MEM_RELEASE);
}

// Unlocking pages that are not locked takes them out of the working set.
void madvise(void* start, size_t bytes, int) { VirtualUnlock(start, bytes); }

size_t sysconf(int) {
  MEMORYSTATUSEX status = {.dwLength = sizeof status};
  GlobalMemoryStatusEx(&status);
  return status.ullAvailPhys / getpagesize();
}

int fsync(int descriptor) { return _commit(descriptor); }

}  // namespace omni

#endif
