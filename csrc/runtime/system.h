// What the runtime asks of the operating system: settings, files and child processes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tlt::runtime {

/// An environment variable. An empty one counts as unset.
std::optional<std::string> environment(const char* variable);

/// The system's words for the error in `errno`.
std::string last_system_error();

/// Prints to standard error, unless this process has printed the same text before.
void warn_once(const std::string& text);

std::optional<std::string> read_file(const std::string& path);

/// A new file is private to its owner. Throws a UserError unless every byte was written.
void write_file(const std::string& path, std::string_view contents);

/// Whatever the umask. A file becomes read-only, and only its owner can write a folder.
void let_everyone_read(const std::string& path);

/// Creates the missing folders of a path, as far as that is possible.
void create_folders(const std::string& path, int mode);

/// The names in a folder. There are none if it cannot be read.
std::vector<std::string> list_folder(const std::string& path);

/// The sizes of a folder's own files, added up.
int64_t bytes_in_folder(const std::string& path);

/// Removes a folder with its contents, as far as that is possible.
void remove_folder(const std::string& path);

/// Text that changes when the file is replaced: its real path, its size and its time.
std::string file_identity(const std::string& path);

/// A new folder that only its owner can enter. It is removed with this object, unless renamed.
class TemporaryFolder {
 public:
  /// Under the first of $TMPDIR, /tmp, /var/tmp and /dev/shm that is safe, writable and not full.
  TemporaryFolder();
  explicit TemporaryFolder(const std::string& parent);
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  [[nodiscard]] const std::string& path() const { return path_; }

  static bool is_its_name(const std::string& name);
  /// Removes those that a killed process left in `parent` long ago.
  static void remove_abandoned(const std::string& parent);

 private:
  bool create_in(const std::string& parent);

  std::string path_;
};

/// `name` itself if it has a slash, else its first match on $PATH, provided that it can be run.
std::optional<std::string> find_program(const std::string& name);

struct ProcessResult {
  bool succeeded = false;
  std::string output;  ///< Standard output and standard error together.
};

/// Runs the program at the path `command[0]`, without a shell, and waits for it.
ProcessResult run_process(const std::vector<std::string>& command);

}  // namespace tlt::runtime
