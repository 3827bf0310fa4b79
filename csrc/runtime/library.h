// Shared libraries, loaded at run time so that building needs neither ROCm nor CUDA.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tlt::runtime {

/// A vendor's own installation.
struct Toolkit {
  const char* variable = nullptr;  ///< The environment variable that names its root.
  const char* usual_root = nullptr;
};

inline constexpr Toolkit kRocm{"ROCM_PATH", "/opt/rocm"};
inline constexpr Toolkit kCudaToolkit{"CUDA_HOME", "/usr/local/cuda"};

/// Where a vendor's library may be.
struct LibrarySearch {
  const char* variable = nullptr;  ///< The environment variable that overrides the search.
  std::string stem;                ///< Its file's name, up to ".so".
  /// The numbers that follow ".so." in the releases that we know, newest first. Later ones do too.
  std::vector<int> releases;
  const char* function = nullptr;  ///< Any that it exports.
  Toolkit toolkit{};
  /// The stem of a library of the same release, which PyTorch may have loaded without this one.
  const char* companion = nullptr;
};

/// A loaded library. It stays loaded until the process ends.
class Library {
 public:
  /// Loads a library from the bytes of its file. Throws a UserError with the loader's reason.
  static Library from_image(std::string_view image);

  /// The library already in the process whose file name is `stem`, ".so" and any version.
  static std::optional<Library> mapped(std::string_view stem);

  /// Takes the first of: the override, the copy that PyTorch links to, another in the process, the
  /// companion's folder, PyTorch's folder and the wheels beside it, the toolkit that the user has
  /// named, the system's search path, and the usual toolkit. If the named toolkit's copy cannot be
  /// loaded there is none, since another would be of another release. A bad override is a
  /// UserError. `refusals` gets a line for each file that exists and cannot be loaded.
  static std::optional<Library> find(const LibrarySearch& search, std::string* refusals = nullptr);

  [[nodiscard]] std::string path() const;

  /// The path of the library, among this one and those that it needs, that exports `symbol`. If
  /// none does, this one's.
  [[nodiscard]] std::string file_with(const std::string& symbol) const;

  /// Throws a UserError if the library lacks the symbol.
  [[nodiscard]] void* symbol(const std::string& name) const;

  template <class Signature>
  [[nodiscard]] Signature* function(const std::string& name) const {
    return reinterpret_cast<Signature*>(symbol(name));
  }

 private:
  explicit Library(void* handle) : handle_(handle) {}
  static std::optional<Library> try_open(const std::string& path);
  static std::optional<Library> linked_by_pytorch(const LibrarySearch& search);

  void* handle_;
};

}  // namespace tlt::runtime
