#include "runtime/library.h"

#include <sys/stat.h>

#include <cstdlib>

#include "check.h"
#include "runtime/system.h"

namespace tlt::runtime {
namespace {

TEST(a_library_that_exists_and_cannot_be_loaded_is_explained) {
  const TemporaryFolder folder;
  create_folders(folder.path() + "/lib", S_IRWXU);
  write_file(folder.path() + "/lib/libdamaged.so.2", "no library");
  std::string refusals;
  CHECK(!Library::find({.variable = "TILELANG_TORCH_UNSET",
                        .stem = "libdamaged",
                        .releases = {2, 1},
                        .function = "damaged",
                        .toolkit = {"TILELANG_TORCH_UNSET", folder.path().c_str()}},
                       &refusals));
  CHECK_CONTAINS(refusals, "libdamaged.so.2 cannot be loaded: ");
  CHECK(refusals.find("libdamaged.so.1") == std::string::npos);
}

TEST(temporary_files_avoid_a_folder_that_is_unsafe_or_absent) {
  const TemporaryFolder outer;
  const std::string inner = outer.path() + "/inner";
  const std::string usual = environment("TMPDIR").value_or("");
  const auto is_used = [&] {
    setenv("TMPDIR", inner.c_str(), 1);
    const TemporaryFolder folder;
    setenv("TMPDIR", usual.c_str(), 1);
    return folder.path().starts_with(inner);
  };
  CHECK(!is_used());
  create_folders(inner, S_IRWXU);
  CHECK(is_used());
  for (const std::string& folder : {outer.path(), inner}) {
    chmod(folder.c_str(), 0777);
    CHECK(!is_used());
    chmod(folder.c_str(), 01777);  // Each user can then rename only their own.
    CHECK(is_used());
  }
}

}  // namespace
}  // namespace tlt::runtime
