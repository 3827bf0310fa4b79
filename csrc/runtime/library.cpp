#include "runtime/library.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <charconv>
#include <cstring>
#include <map>

#include "runtime/system.h"
#include "support/error.h"

namespace tlt::runtime {
namespace {

using Paths = std::vector<std::string>;

std::string folder_of(const std::string& path) { return path.substr(0, path.rfind('/')); }

/// PyTorch's own libraries, and the vendors' wheels in the same site-packages.
Paths wheel_folders() {
  const std::optional<Library> torch = Library::mapped("libtorch_cpu");
  if (!torch) return {};
  const std::string own = folder_of(torch->path());
  const std::string packages = folder_of(folder_of(own));
  return {own, packages + "/nvidia/cu13/lib", packages + "/nvidia/cuda_nvrtc/lib",
          packages + "/_rocm_sdk_core/lib"};
}

Paths pytorchs_folders(const LibrarySearch& search) {
  Paths folders = wheel_folders();
  if (search.companion == nullptr) return folders;
  if (const std::optional<Library> companion = Library::mapped(search.companion))
    folders.insert(folders.begin(), folder_of(companion->path()));
  return folders;
}

Paths toolkit_folders(const std::string& root) { return {root + "/lib", root + "/lib64"}; }

/// Each folder's newest release, unless that is too old. A name without a number counts only where
/// it stands alone: otherwise it is a link to one of the others.
Paths files_in(const Paths& folders, const LibrarySearch& search) {
  constexpr int kUnnumbered = -1;
  const std::string plain = search.stem + ".so";
  Paths paths;
  for (const std::string& folder : folders) {
    std::map<int, std::string> found;
    for (const std::string& name : list_folder(folder)) {
      int release = kUnnumbered;
      if (name.starts_with(plain + "."))
        std::from_chars(&name[plain.size() + 1], name.data() + name.size(), release);
      if (release == kUnnumbered && name != plain) continue;
      std::string& shortest = found[release];
      if (shortest.empty() || name < shortest) shortest = name;
    }
    if (found.empty()) continue;
    const auto& [release, name] = *found.rbegin();
    if (release == kUnnumbered || release >= search.releases.back())
      paths.push_back(cat(folder, "/", name));
  }
  return paths;
}

/// A name without a number comes last, since it may be any release.
Paths usual_places(const LibrarySearch& search) {
  Paths paths;
  for (const int release : search.releases) paths.push_back(cat(search.stem, ".so.", release));
  if (search.toolkit.usual_root == nullptr) return paths;
  for (const std::string& path : files_in(toolkit_folders(search.toolkit.usual_root), search))
    paths.push_back(path);
  paths.push_back(search.stem + ".so");
  return paths;
}

}  // namespace

std::optional<Library> Library::try_open(const std::string& path) {
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  return handle == nullptr ? std::nullopt : std::optional(Library(handle));
}

Library Library::from_image(std::string_view image) {
  const auto open_at = [&](const std::string& path) {
    write_file(path, image);
    if (const std::optional<Library> library = try_open(path)) return *library;
    fail("cannot load ", dlerror());
  };
  try {
    return open_at(TemporaryFolder().path() + "/kernel.so");
  } catch (const UserError& error) {
    // No folder can be written, or none allows execution. The loader knows a library by its path,
    // so this file stays open, and its number is never used again.
    const int file = memfd_create("kernel.so", MFD_CLOEXEC);
    try {
      return open_at(cat("/proc/self/fd/", file));
    } catch (const UserError&) {
      close(file);
      throw error;
    }
  }
}

std::optional<Library> Library::mapped(std::string_view stem) {
  std::string name = cat(stem, ".so");  // Becomes the whole path of the first that matches.
  const auto matches = [](dl_phdr_info* binary, size_t, void* context) {
    std::string& wanted = *static_cast<std::string*>(context);
    if (!std::string_view(basename(binary->dlpi_name)).starts_with(wanted)) return 0;
    wanted = binary->dlpi_name;
    return 1;
  };
  return dl_iterate_phdr(matches, &name) != 0 ? try_open(name) : std::nullopt;
}

std::optional<Library> Library::linked_by_pytorch(const LibrarySearch& search) {
  for (const char* stem : {"libtorch_hip", "libtorch_cuda"}) {
    const std::optional<Library> torch = mapped(stem);
    const void* address = torch ? dlsym(torch->handle_, search.function) : nullptr;
    Dl_info home{};
    if (address == nullptr || dladdr(address, &home) == 0) continue;
    // ROCm 6's runtime also exports hipRTC's functions. A wheel may add a hash to a file's name.
    if (std::string_view(basename(home.dli_fname)).starts_with(search.stem))
      return try_open(home.dli_fname);
  }
  return std::nullopt;
}

std::optional<Library> Library::find(const LibrarySearch& search, std::string* refusals) {
  if (const std::optional<std::string> path = environment(search.variable)) {
    if (std::optional<Library> library = try_open(*path)) return library;
    fail(search.variable, " is '", *path, "', which cannot be loaded (", dlerror(),
         "). Set it to the path of ", search.stem, ".so.", search.releases.front(),
         ", or unset it.");
  }
  if (auto library = linked_by_pytorch(search)) return library;
  if (auto library = mapped(search.stem)) return library;

  const auto first_of = [&](const Paths& paths) -> std::optional<Library> {
    for (const std::string& path : paths) {
      if (auto library = try_open(path)) return library;
      if (refusals != nullptr && access(path.c_str(), F_OK) == 0)
        *refusals += cat("\n", path, " cannot be loaded: ", dlerror());
    }
    return std::nullopt;
  };
  if (auto library = first_of(files_in(pytorchs_folders(search), search))) return library;
  const char* variable = search.toolkit.variable;
  const std::optional<std::string> root =
      variable != nullptr ? environment(variable) : std::nullopt;
  const Paths named = root ? files_in(toolkit_folders(*root), search) : Paths{};
  if (named.empty()) return first_of(usual_places(search));
  const std::optional<Library> library = first_of(named);
  if (!library && refusals != nullptr)
    *refusals += cat("\nUnset ", variable, " to look for the system's own.");
  return library;
}

std::string Library::path() const {
  link_map* map = nullptr;
  invariant(dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0,
            "a loaded library has no path");
  return map->l_name;
}

std::string Library::file_with(const std::string& symbol) const {
  Dl_info place{};
  const void* address = dlsym(handle_, symbol.c_str());
  return address != nullptr && dladdr(address, &place) != 0 ? place.dli_fname : path();
}

void* Library::symbol(const std::string& name) const {
  void* address = dlsym(handle_, name.c_str());
  if (address == nullptr) fail(path(), " has no function ", name, ". Install a newer release.");
  return address;
}

}  // namespace tlt::runtime
