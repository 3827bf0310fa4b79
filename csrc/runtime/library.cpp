#include "runtime/library.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "runtime/system.h"
#include "support/error.h"

namespace tlt::runtime {
namespace {

std::string folder_of(const std::string& path) { return path.substr(0, path.rfind('/')); }

/// PyTorch's own libraries, and the vendors' wheels in the same site-packages.
std::vector<std::string> wheel_folders() {
  const std::optional<Library> torch = Library::mapped("libtorch_cpu");
  if (!torch) return {};
  const std::string own = folder_of(torch->path());
  const std::string packages = folder_of(folder_of(own));
  return {own, packages + "/nvidia/cu13/lib", packages + "/nvidia/cuda_nvrtc/lib",
          packages + "/_rocm_sdk_core/lib"};
}

/// What to give the loader, the best first.
std::vector<std::string> candidates(const LibrarySearch& search) {
  std::vector<std::string> paths;
  std::vector<std::string> pytorchs = wheel_folders();
  if (search.companion != nullptr) {
    if (const std::optional<Library> companion = Library::mapped(search.companion)) {
      pytorchs.insert(pytorchs.begin(), folder_of(companion->path()));
    }
  }
  for (const std::string& folder : pytorchs) {
    for (const std::string& name : search.names) paths.push_back(cat(folder, "/", name));
  }

  std::vector<std::string> prefixes{""};  // The system's search path.
  for (const std::string& folder : search.folders) prefixes.push_back(folder + "/");
  for (const bool versioned : {true, false}) {
    for (const std::string& prefix : prefixes) {
      for (const std::string& name : search.names) {
        if (name.ends_with(".so") != versioned) paths.push_back(prefix + name);
      }
    }
  }
  return paths;
}

}  // namespace

std::vector<std::string> toolkit_folders(const char* variable, const char* usual_root) {
  std::vector<std::string> folders;
  for (const auto& root : {environment(variable), std::optional<std::string>(usual_root)}) {
    if (root) folders.insert(folders.end(), {*root + "/lib", *root + "/lib64"});
  }
  return folders;
}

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

std::optional<Library> Library::find(const LibrarySearch& search, std::string* refusals) {
  if (const std::optional<std::string> path = environment(search.variable)) {
    if (std::optional<Library> library = try_open(*path)) return library;
    fail(search.variable, " is '", *path, "', which cannot be loaded (", dlerror(),
         "). Set it to the path of ", search.names.front(), ", or unset it.");
  }
  const std::string& first_name = search.names.front();
  if (auto library = mapped(first_name.substr(0, first_name.find(".so")))) return library;

  for (const std::string& path : candidates(search)) {
    if (auto library = try_open(path)) return library;
    if (refusals != nullptr && access(path.c_str(), F_OK) == 0) {
      *refusals += cat("\n", path, " cannot be loaded: ", dlerror());
    }
  }
  return std::nullopt;
}

std::string Library::path() const {
  link_map* map = nullptr;
  invariant(dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0,
            "a loaded library has no path");
  return map->l_name;
}

void* Library::symbol(const std::string& name) const {
  void* address = dlsym(handle_, name.c_str());
  if (address == nullptr) fail(path(), " has no function ", name, ". Install a newer release.");
  return address;
}

}  // namespace tlt::runtime
