// The caches in memory and on disk.
#include <sys/stat.h>

#include <cstdlib>
#include <filesystem>
#include <latch>
#include <thread>

#include "check.h"
#include "jit/disk_cache.h"
#include "jit/once_map.h"
#include "jit/serialize.h"
#include "runtime/system.h"
#include "support/error.h"

namespace tlt::jit {
namespace {

TEST(a_slow_key_keeps_no_other_waiting_and_is_made_once) {
  OnceMap<int, int> map;
  std::latch started(1);
  std::latch other_done(1);
  std::jthread slow([&] {
    map.get(1, [&] {
      started.count_down();
      other_done.wait();
      return 10;
    });
  });
  started.wait();
  const int other = map.get(2, [] { return 20; });
  other_done.count_down();
  CHECK_EQUAL(other, 20);
  CHECK_EQUAL(map.get(1, [] { return -1; }), 10);
}

TEST(a_failure_is_not_remembered) {
  OnceMap<int, int> map;
  CHECK_THROWS(map.get(1, []() -> int { fail("no compiler"); }), "no compiler");
  CHECK_EQUAL(map.get(1, [] { return 10; }), 10);
}

Build small_build() {
  const Formula rows{{{Formula::Kind::Size, 2, 1}}};
  const ParameterPlan map{.kind = ParameterPlan::Kind::TensorMap,
                          .written = true,
                          .map = {.sizes = {rows}, .box = {64, 8, 1, 1}, .swizzle_bytes = 128}};
  const KernelPlan kernel{"scale", {"types ", "instructions ", "body"}, {map}, rows, 128, 4096};
  return {{"sm_90a", {kernel}, "a report"}, {{std::string("\0code", 5), "a log"}}};
}

TEST(a_build_survives_serialisation) {
  const std::string bytes = serialize("key", small_build());
  const Build build = deserialize("key", bytes).value();
  CHECK_EQUAL(build.plan.kernels.at(0).parameters.at(0).map.sizes[0].steps.at(0).dimension, 1);
  CHECK_EQUAL(build.binaries.at(0).code, std::string("\0code", 5));
  CHECK(serialize("key", build) == bytes);
  CHECK(!deserialize("another key", bytes));
}

TEST(every_truncation_and_every_changed_byte_is_noticed) {
  const std::string bytes = serialize("key", small_build());
  for (size_t place = 0; place < bytes.size(); ++place) {
    std::string changed = bytes;
    changed[place] ^= 1;
    CHECK(!deserialize("key", changed));
    CHECK(!deserialize("key", bytes.substr(0, place)));
  }
}

/// Points the disk cache at a new folder that holds one entry.
struct CacheWithOneEntry {
  runtime::TemporaryFolder folder;
  DiskKey key{"scale", "everything"};
  std::string entry;

  CacheWithOneEntry() {
    setenv("TILELANG_TORCH_CACHE_DIR", folder.path().c_str(), 1);
    write_to_disk(key, small_build(), ".cu");
    entry = std::filesystem::directory_iterator(folder.path())->path();
  }
};

TEST(an_entry_keeps_its_source_and_log) {
  const CacheWithOneEntry cache;
  CHECK_EQUAL(read_from_disk(cache.key).value().plan.report, "a report");
  CHECK(!read_from_disk({"scale", "something else"}));
  CHECK_EQUAL(runtime::read_file(cache.entry + "/scale.cu").value(), "types instructions body");
  CHECK_EQUAL(runtime::read_file(cache.entry + "/scale.log").value(), "a log");
}

TEST(a_damaged_entry_is_a_miss_and_is_replaced) {
  const CacheWithOneEntry cache;
  std::filesystem::resize_file(cache.entry + "/build", 100);
  CHECK(!read_from_disk(cache.key));
  write_to_disk(cache.key, small_build(), ".cu");
  CHECK(read_from_disk(cache.key).has_value());
}

TEST(a_folder_that_others_can_write_is_not_read) {
  const CacheWithOneEntry cache;
  chmod(cache.folder.path().c_str(), 0777);
  CHECK(!read_from_disk(cache.key));
}

}  // namespace
}  // namespace tlt::jit
