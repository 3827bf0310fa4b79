#include "runtime/library.h"

#include "check.h"
#include "runtime/system.h"

namespace tlt::runtime {
namespace {

TEST(a_library_that_exists_and_cannot_be_loaded_is_explained) {
  const TemporaryFolder folder;
  write_file(folder.path() + "/libdamaged.so.2", "no library");
  std::string refusals;
  CHECK(!Library::find({.variable = "TILELANG_TORCH_UNSET",
                        .names = {"libdamaged.so.2", "libdamaged.so.1"},
                        .folders = {folder.path()}},
                       &refusals));
  CHECK_CONTAINS(refusals, "libdamaged.so.2 cannot be loaded: ");
  CHECK(refusals.find("libdamaged.so.1") == std::string::npos);
}

}  // namespace
}  // namespace tlt::runtime
