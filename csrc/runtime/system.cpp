#include "runtime/system.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "support/error.h"

namespace tlt::runtime {
namespace {

bool is_executable(const std::string& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) &&
         access(path.c_str(), X_OK) == 0;
}

pid_t spawn(const std::vector<std::string>& command, const std::string& output_path) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, output_path.c_str(), O_WRONLY | O_CREAT,
                                   S_IRUSR | S_IWUSR);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawn(&child, words[0], &actions, nullptr, words.data(), environ);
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

std::optional<std::string> read_file(const std::string& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream contents;
  contents << file.rdbuf();
  return std::move(contents).str();
}

void write_file(const std::string& path, std::string_view contents) {
  std::ofstream file(path, std::ios::binary);
  file << contents;
  file.close();
  if (!file) fail("cannot write ", path, ": ", last_system_error());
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

TemporaryFolder::TemporaryFolder() : TemporaryFolder(environment("TMPDIR").value_or("/tmp")) {}

TemporaryFolder::TemporaryFolder(const std::string& parent) : path_(parent + "/.tilelang-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) {
    fail("cannot create a folder in ", parent, ": ", last_system_error(),
         ". Set TMPDIR to a folder that you can write.");
  }
}

TemporaryFolder::~TemporaryFolder() { remove_folder(path_); }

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
  const pid_t child = spawn(command, output_path);
  // Where the application ignores SIGCHLD, this waits and then fails. The status stays zero.
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return {WIFEXITED(status) && WEXITSTATUS(status) == 0, read_file(output_path).value_or("")};
}

}  // namespace tlt::runtime
