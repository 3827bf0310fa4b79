// Shared libraries, loaded at run time so that building needs neither ROCm nor CUDA.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tlt::runtime {

/// Where a vendor's library may be.
struct LibrarySearch {
  const char* variable = nullptr;    ///< The environment variable that overrides the search.
  std::vector<std::string> names;    ///< File names, the preferred one first.
  std::vector<std::string> folders;  ///< Of the vendor's own installations.
  /// The stem of a library of the same release, which PyTorch may have loaded without this one.
  const char* companion = nullptr;
};

/// The library folders of a vendor's toolkit: under the root in `variable`, then the usual one.
std::vector<std::string> toolkit_folders(const char* variable, const char* usual_root);

/// A loaded library. It stays loaded until the process ends.
class Library {
 public:
  /// Loads a library from the bytes of its file. Throws a UserError with the loader's reason.
  static Library from_image(std::string_view image);

  /// The library already in the process whose file name is `stem`, ".so" and any version.
  static std::optional<Library> mapped(std::string_view stem);

  /// Tries the override, a copy already in the process, the companion's folder, PyTorch's folder
  /// and the wheels beside it, the system's search path and `folders`, in that order. In the last
  /// two a name without a version comes last, since it may be any release. A bad override is a
  /// UserError. `refusals` gets a line for each file that exists and cannot be loaded.
  static std::optional<Library> find(const LibrarySearch& search, std::string* refusals = nullptr);

  [[nodiscard]] std::string path() const;

  /// Throws a UserError if the library lacks the symbol.
  [[nodiscard]] void* symbol(const std::string& name) const;

  template <class Signature>
  [[nodiscard]] Signature* function(const std::string& name) const {
    return reinterpret_cast<Signature*>(symbol(name));
  }

 private:
  explicit Library(void* handle) : handle_(handle) {}
  static std::optional<Library> try_open(const std::string& path);

  void* handle_;
};

}  // namespace tlt::runtime
