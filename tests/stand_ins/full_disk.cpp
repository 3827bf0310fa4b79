// Preloaded, this refuses every write to a file under $STAND_IN_FULL_FOLDER, as a full disk does.
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

bool is_on_the_full_disk(int file) {
  const char* folder = std::getenv("STAND_IN_FULL_FOLDER");
  struct stat status{};
  if (folder == nullptr || fstat(file, &status) != 0) return false;
  if (!S_ISREG(status.st_mode) || status.st_nlink == 0) return false;  // It is in no folder.
  char link[32];
  char path[4096] = "";
  std::snprintf(link, sizeof(link), "/proc/self/fd/%d", file);
  return readlink(link, path, sizeof(path) - 1) > 0 && std::strstr(path, folder) == path;
}

}  // namespace

extern "C" ssize_t write(int file, const void* bytes, size_t count) {
  if (!is_on_the_full_disk(file)) return syscall(SYS_write, file, bytes, count);
  errno = ENOSPC;
  return -1;
}
