#include "runtime/system.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "runtime/trust.h"
#include "support/error.h"

namespace tlt::runtime {
namespace {

constexpr std::string_view kTemporaryPrefix = ".tilelang-";

bool has_room_to_compile(const std::string& folder) {
  constexpr uint64_t kBytes = 16 << 20;
  struct statvfs disk{};
  const bool has_limit = statvfs(folder.c_str(), &disk) == 0 && disk.f_blocks > 0;
  if (has_limit && disk.f_bavail * disk.f_frsize < kBytes) return false;
  try {
    write_file(folder + "/probe", "A quota shows only in a write.");
    return std::remove((folder + "/probe").c_str()) == 0;
  } catch (const UserError&) {
    return false;
  }
}

bool is_executable(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

std::vector<char*> null_terminated(const std::vector<std::string>& words) {
  std::vector<char*> pointers;
  for (const std::string& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

/// The child keeps its own temporary files in `folder`.
pid_t spawn(const std::vector<std::string>& command, const std::string& folder,
            const std::string& output_path) {
  std::vector<std::string> settings{"TMPDIR=" + folder};
  for (char** setting = environ; *setting != nullptr; ++setting) {
    if (!std::string_view(*setting).starts_with("TMPDIR=")) settings.emplace_back(*setting);
  }

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, output_path.c_str(), O_WRONLY | O_CREAT,
                                   S_IRUSR | S_IWUSR);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawn(&child, command[0].c_str(), &actions, nullptr,
                                null_terminated(command).data(), null_terminated(settings).data());
  posix_spawn_file_actions_destroy(&actions);
  require(error == 0, "cannot run ", command[0], ": ", std::generic_category().message(error));
  return child;
}

}  // namespace

std::optional<std::string> environment(const char* variable) {
  const char* value = std::getenv(variable);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::string last_system_error() { return std::generic_category().message(errno); }

void warn_once(const std::string& text) {
  // Without a lock, which a fork could leave taken. Two texts that share a place may repeat.
  static std::array<std::atomic<size_t>, 64> printed;
  const size_t hash = std::hash<std::string>()(text);
  if (printed[hash % printed.size()].exchange(hash) != hash)
    std::fprintf(stderr, "tilelang_torch: %s\n", text.c_str());
}

std::optional<std::string> read_file(const std::string& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream contents;
  contents << file.rdbuf();
  return std::move(contents).str();
}

void write_file(const std::string& path, std::string_view contents) {
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (file < 0) fail("cannot write ", path, ": ", last_system_error());
  while (!contents.empty()) {
    const ssize_t count = write(file, contents.data(), contents.size());
    if (count < 0 && errno != EINTR) break;
    if (count > 0) contents.remove_prefix(count);
  }
  if (close(file) != 0 || !contents.empty()) fail("cannot write ", path, ": ", last_system_error());
}

void let_everyone_read(const std::string& path) {
  std::error_code ignored;
  chmod(path.c_str(), std::filesystem::is_directory(path, ignored) ? 0755 : 0444);
}

void create_folders(const std::string& path, int mode) {
  for (size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    mkdir(path.substr(0, end).c_str(), mode);
  }
}

std::vector<std::string> list_folder(const std::string& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator each(path, error), end; each != end;
       each.increment(error))
    names.push_back(each->path().filename());
  return names;
}

int64_t bytes_in_folder(const std::string& path) {
  int64_t bytes = 0;
  for (const std::string& name : list_folder(path)) {
    struct stat status{};
    if (lstat(cat(path, "/", name).c_str(), &status) == 0) bytes += status.st_size;
  }
  return bytes;
}

void remove_folder(const std::string& path) {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

std::string file_identity(const std::string& path) {
  std::error_code error;
  const std::string real_path = std::filesystem::canonical(path, error);
  struct stat status{};
  if (error || stat(real_path.c_str(), &status) != 0) return path;
  return cat(real_path, ", ", status.st_size, " bytes, modified at ", status.st_mtime);
}

TemporaryFolder::TemporaryFolder() {
  const std::string chosen = environment("TMPDIR").value_or("/tmp");
  for (const char* candidate : {chosen.c_str(), "/tmp", "/var/tmp", "/dev/shm"}) {
    std::error_code error;  // The path is absolute, so no program takes it for an option.
    const std::string parent = std::filesystem::canonical(candidate, error);
    if (!is_safe_parent(parent) || !create_in(parent)) continue;
    if (has_room_to_compile(path_)) return;
    remove_folder(path_);
  }
  fail("found no place for temporary files. Set TMPDIR to a folder with 16 MB free, which you can ",
       "write and whose contents other users cannot replace.");
}

TemporaryFolder::TemporaryFolder(const std::string& parent) {
  if (!create_in(parent)) fail("cannot write in ", parent, ": ", last_system_error());
}

TemporaryFolder::~TemporaryFolder() { remove_folder(path_); }

bool TemporaryFolder::is_its_name(const std::string& name) {
  return name.starts_with(kTemporaryPrefix) && name.size() == kTemporaryPrefix.size() + 6;
}

void TemporaryFolder::remove_abandoned(const std::string& parent) {
  constexpr time_t kHour = 3600;
  for (const std::string& name : list_folder(parent)) {
    const std::string path = cat(parent, "/", name);
    struct stat status{};
    if (is_its_name(name) && lstat(path.c_str(), &status) == 0 &&
        status.st_mtime < std::time(nullptr) - kHour)
      remove_folder(path);
  }
}

bool TemporaryFolder::create_in(const std::string& parent) {
  path_ = cat(parent, "/", kTemporaryPrefix, "XXXXXX");
  return mkdtemp(path_.data()) != nullptr;
}

std::optional<std::string> find_program(const std::string& name) {
  if (name.find('/') != std::string::npos) {
    return is_executable(name) ? std::optional(name) : std::nullopt;
  }
  std::istringstream folders(environment("PATH").value_or("/usr/bin:/bin"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    std::string path = cat(folder, "/", name);
    if (!folder.empty() && is_executable(path)) return path;
  }
  return std::nullopt;
}

ProcessResult run_process(const std::vector<std::string>& command) {
  // A file, not a pipe: a fork in another thread could hold a pipe open for ever.
  const TemporaryFolder folder;
  const std::string output_path = folder.path() + "/output";
  const pid_t child = spawn(command, folder.path(), output_path);
  // Where the application ignores SIGCHLD, this waits and then fails. The status stays zero.
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return {WIFEXITED(status) && WEXITSTATUS(status) == 0, read_file(output_path).value_or("")};
}

}  // namespace tlt::runtime
