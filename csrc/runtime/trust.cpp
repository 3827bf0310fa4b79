#include "runtime/trust.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <utility>

#include "support/error.h"

namespace tlt::runtime {
namespace {

namespace fs = std::filesystem;

bool has_trusted_owner(const struct stat& status) {
  return status.st_uid == geteuid() || status.st_uid == 0;
}

/// An access control list that lets anyone else write shows as the group's permission.
bool others_can_write(const struct stat& status) {
  return (status.st_mode & (S_IWGRP | S_IWOTH)) != 0;
}

/// Walks down a path, and holds its last step open.
class Walk {
 public:
  Walk() = default;
  Walk(const Walk&) = delete;
  Walk& operator=(const Walk&) = delete;
  ~Walk() { move_to(-1); }

  /// False if `name` cannot be opened.
  bool enter(const fs::path& name) {
    path_ /= name;
    // Without O_NONBLOCK, a pipe in a file's place would make us wait for ever.
    move_to(openat(descriptor_, name.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (fstat(descriptor_, &status_) != 0) return false;
    require(has_trusted_owner(status_), path_.string(), " belongs to user ", status_.st_uid,
            ". Give it to yourself or to root, with `chown -R`.");
    require(!others_can_write(status_), path_.string(),
            " can be written by other users. Run `chmod -R go-w` on it.");
    return true;
  }

  [[nodiscard]] std::optional<std::string> contents() const {
    constexpr off_t kLargestFile = off_t{1} << 28;
    if (!S_ISREG(status_.st_mode) || status_.st_size > kLargestFile) return std::nullopt;
    std::string bytes(status_.st_size, '\0');
    for (size_t done = 0; done < bytes.size();) {
      const ssize_t count = read(descriptor_, &bytes[done], bytes.size() - done);
      if (count <= 0) return std::nullopt;
      done += count;
    }
    return bytes;
  }

 private:
  void move_to(int next) {
    if (const int previous = std::exchange(descriptor_, next); previous >= 0) close(previous);
  }

  int descriptor_ = AT_FDCWD;
  fs::path path_;
  struct stat status_{};
};

}  // namespace

void require_trusted(const fs::path& path) { Walk().enter(path); }

std::optional<std::string> read_trusted_file(const fs::path& folder, const fs::path& relative) {
  Walk walk;
  if (!walk.enter(folder)) return std::nullopt;
  for (const fs::path& name : relative) {
    if (!walk.enter(name)) return std::nullopt;
  }
  return walk.contents();
}

bool is_safe_parent(const fs::path& folder) {
  constexpr uid_t kUnmapped = 65534;  // Root, as a container without privileges sees it.
  std::error_code error;
  fs::path above;
  for (const fs::path& name : fs::canonical(folder, error)) {
    above /= name;
    struct stat status{};
    if (stat(above.c_str(), &status) != 0) return false;
    if (!has_trusted_owner(status) && status.st_uid != kUnmapped) return false;
    if (others_can_write(status) && (status.st_mode & S_ISVTX) == 0) return false;
  }
  return !error;
}

}  // namespace tlt::runtime
