// Preloaded into a conversion, it counts the calls that change files. At number FAULT_AT it kills the process or, with
// FAULT_ERRNO, fails from there on. Without FAULT_AT it prints the count at exit.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static _Atomic int calls;

static int fails(void) {
  const char* at = getenv("FAULT_AT");
  if (++calls < (at ? atoi(at) : 1 << 30)) return 0;
  if (!getenv("FAULT_ERRNO")) raise(SIGKILL);
  errno = atoi(getenv("FAULT_ERRNO"));
  return 1;
}

#define NEXT(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

// Half of it is written first, as a kill may leave it.
ssize_t pwrite(int file, const void* data, size_t size, off_t offset) {
  if (NEXT(pwrite)(file, data, size / 2, offset) < 0 || fails()) return -1;
  return NEXT(pwrite)(file, data, size, offset);
}

int ftruncate(int file, off_t size) { return fails() ? -1 : NEXT(ftruncate)(file, size); }
int rename(const char* from, const char* to) { return fails() ? -1 : NEXT(rename)(from, to); }
int remove(const char* path) { return fails() ? -1 : NEXT(remove)(path); }
int unlinkat(int folder, const char* path, int flags) { return fails() ? -1 : NEXT(unlinkat)(folder, path, flags); }

__attribute__((destructor)) static void report(void) {
  if (!getenv("FAULT_AT")) printf("%d\n", calls);
}
