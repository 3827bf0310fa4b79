// Builds on disk: their bytes, the cache and bundles.
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <thread>

#include "check.h"
#include "jit/bundle.h"
#include "jit/disk_cache.h"
#include "jit/serialize.h"
#include "jit/source_digest.h"
#include "runtime/system.h"
#include "runtime/trust.h"

namespace tlt::jit {
namespace {

namespace fs = std::filesystem;
using runtime::list_folder;
using runtime::read_file;
using runtime::write_file;

Build small_build(const std::string& code = std::string("\0code", 5)) {
  const Formula rows{{{Formula::Kind::Size, 2, 1}}};
  const ParameterPlan map{.kind = ParameterPlan::Kind::TensorMap,
                          .written = true,
                          .map = {.sizes = {rows}, .box = {64, 8, 1, 1}, .swizzle_bytes = 128}};
  const KernelPlan kernel{"scale", {"types ", "instructions ", "body"}, {map}, rows, 128, 4096};
  return {{"sm_90a", {kernel}, "a report"}, {{code, "a log"}}};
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

// The standard does not promise this, and a bundle that another machine made relies on it.
TEST(an_entry_has_one_name_on_every_machine) {
  const EntryKey key{"scale-sm_90a", "a key of several words, für 8 bytes at a time"};
  CHECK_EQUAL(key.name(), "scale-sm_90a-6b2cc79d64ca2bcf");
}

// ---- The disk cache ----

EntryKey key_of(const std::string& text) { return {"scale-sm_90a", text}; }

/// Points the disk cache at a new folder that holds one entry.
struct Cache {
  runtime::TemporaryFolder parent;
  std::string folder = parent.path() + "/a cache/für $kernels";
  EntryKey key = key_of("everything");
  std::string entry = folder + "/" + key.name();

  Cache() {
    setenv("TILELANG_TORCH_CACHE_DIR", folder.c_str(), 1);
    write();
  }
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;
  ~Cache() { unsetenv("TILELANG_TORCH_CACHE_MB"); }

  void write() const { write_to_cache(key, small_build(), ".cu"); }
  [[nodiscard]] bool hits() const { return read_from_cache(key).has_value(); }
};

TEST(an_entry_keeps_its_source_and_log) {
  const Cache cache;
  CHECK_EQUAL(read_from_cache(cache.key).value().plan.report, "a report");
  CHECK(!read_from_cache(key_of("something else")));
  CHECK_EQUAL(read_file(cache.entry + "/scale.cu").value(), "types instructions body");
  CHECK_EQUAL(read_file(cache.entry + "/scale.log").value(), "a log");
}

TEST(the_cache_is_private_under_any_umask) {
  const mode_t previous = umask(0);
  const Cache cache;
  umask(previous);
  CHECK(cache.hits());
  for (const auto& each : fs::recursive_directory_iterator(cache.parent.path()))
    CHECK((each.status().permissions() & ~fs::perms::owner_all) == fs::perms::none);
}

TEST(every_kind_of_damage_is_a_miss_and_is_mended) {
  using Damage = void (*)(const std::string& path);
  const std::initializer_list<Damage> damages{
      [](const std::string& path) { fs::remove_all(path); },
      [](const std::string& path) { fs::remove_all(path), write_file(path, ""); },
      [](const std::string& path) { fs::remove_all(path), write_file(path, "something else"); },
      [](const std::string& path) { fs::remove_all(path), fs::create_directory(path); },
      [](const std::string& path) { fs::remove_all(path), fs::create_symlink(path, path); },
      [](const std::string& path) { fs::remove_all(path), mkfifo(path.c_str(), S_IRWXU); },
      [](const std::string& path) { chmod(path.c_str(), 0770); },
      [](const std::string& path) { chmod(path.c_str(), 0707); }};
  const Cache cache;
  for (const std::string& path : {cache.entry, cache.entry + "/build"}) {
    for (const Damage damage : damages) {
      damage(path);
      CHECK(!cache.hits());
      cache.write();
      CHECK(cache.hits());
      CHECK_EQUAL(list_folder(cache.folder), std::vector{cache.key.name()});
    }
  }
}

TEST(a_folder_that_others_can_write_is_neither_read_nor_written_nor_cleared) {
  const Cache cache;
  for (const int mode : {0770, 0707, 01777}) {
    chmod(cache.folder.c_str(), mode);
    CHECK(!cache.hits());
    write_to_cache(key_of("another"), small_build(), ".cu");
    CHECK_THROWS(clear_cache(), "chmod -R go-w");
    CHECK_EQUAL(list_folder(cache.folder).size(), 1U);
  }
}

TEST(nothing_of_another_user_is_read) {
  if (geteuid() != 0) return;  // Only root can give a file away.
  const Cache cache;
  for (const std::string& path : {cache.folder, cache.entry, cache.entry + "/build"}) {
    CHECK(chown(path.c_str(), 12345, 0) == 0);
    CHECK(!cache.hits());
    CHECK_THROWS(runtime::require_trusted(path), "belongs to user 12345");
    CHECK(chown(path.c_str(), 0, 0) == 0);
    CHECK(cache.hits());
  }
}

TEST(a_write_that_is_cut_short_leaves_nothing) {
  const Cache cache;
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{100, usual.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  write_to_cache(key_of("another"), small_build(), ".cu");
  setrlimit(RLIMIT_FSIZE, &usual);
  CHECK_EQUAL(list_folder(cache.folder), std::vector{cache.key.name()});
}

TEST(a_label_cannot_leave_the_folder) {
  const Cache cache;
  for (const std::string& name : {std::string("../../a b;é"), std::string(1000, 'x')}) {
    const EntryKey key{name + "-gfx942", name};
    write_to_cache(key, small_build(), ".hip");
    CHECK(read_from_cache(key).has_value());
  }
  CHECK_EQUAL(list_entries(cache.folder).size(), 3U);
  CHECK_EQUAL(list_folder(cache.parent.path()).size(), 1U);
}

TEST(the_cache_stays_within_its_limit_and_keeps_what_is_used) {
  const Cache cache;
  setenv("TILELANG_TORCH_CACHE_MB", "1", 1);
  for (int number = 0; number < 30; ++number) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));  // A tick of the files' clock.
    CHECK(cache.hits());
    write_to_cache(key_of(to_text(number)), small_build(std::string(100'000, 'x')), ".cu");
    int64_t bytes = 0;
    for (const Entry& entry : list_entries(cache.folder)) bytes += entry.bytes;
    CHECK(bytes <= 1 << 20);
  }
  CHECK(read_from_cache(key_of("25")).has_value());
  CHECK(!read_from_cache(key_of("15")));
}

TEST(a_limit_of_zero_turns_the_cache_off_and_a_bad_one_is_ignored) {
  const Cache cache;
  setenv("TILELANG_TORCH_CACHE_MB", "0", 1);
  CHECK(!cache.hits());
  for (const char* bad : {"5GB", "-1", "99999999999999999999"}) {
    setenv("TILELANG_TORCH_CACHE_MB", bad, 1);
    CHECK_EQUAL(cache_limit(), 1 << 30);
  }
}

TEST(clearing_removes_only_entries_and_old_drafts) {
  const Cache cache;
  const std::vector<std::string> kept{".tilelang-recent", "notes-0123456789abcdef", "run-sm_90a-7"};
  for (const std::string& name : kept) fs::create_directory(cache.folder + "/" + name);
  const std::string draft = cache.folder + "/.tilelang-killed";
  fs::create_directory(draft);
  fs::last_write_time(draft, fs::last_write_time(draft) - std::chrono::hours(2));
  clear_cache();
  std::vector<std::string> left = list_folder(cache.folder);
  std::ranges::sort(left);
  CHECK_EQUAL(left, kept);
}

TEST(threads_write_read_and_clear_at_once) {
  const Cache cache;
  std::atomic<int> wrong = 0;
  const auto work = [&] {
    for (int step = 0; step < 100; ++step) {
      cache.write();
      const std::optional<Build> build = read_from_cache(cache.key);
      if (build && build->binaries.at(0).code != small_build().binaries[0].code) ++wrong;
      if (step % 10 == 0) clear_cache();
    }
  };
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) thread = std::jthread(work);
  threads.clear();
  CHECK_EQUAL(wrong.load(), 0);
  cache.write();
  CHECK(cache.hits());
}

// ---- Bundles ----

struct Bundle {
  runtime::TemporaryFolder parent;
  std::string folder = parent.path() + "/bundle";
  EntryKey key = key_of("everything");
  std::string entries = cat(folder, "/kernels-", source_digest());
  std::string entry = entries + "/" + key.name();

  Bundle() {
    prepare_bundle(folder);
    add();
  }
  void add() const { add_to_bundle(folder, key, small_build(), ".cu"); }
  [[nodiscard]] bool hits() const { return read_from_bundle(folder, key).has_value(); }
};

TEST(a_bundle_has_format_1_and_read_only_files) {
  const Bundle bundle;
  CHECK_EQUAL(read_file(bundle.folder + "/manifest").value(), "tilelang_torch bundle\nformat 1\n");
  CHECK(bundle.hits());
  CHECK(!read_from_bundle(bundle.folder, key_of("something else")));
  for (const auto& each : fs::recursive_directory_iterator(bundle.folder))
    CHECK_EQUAL(static_cast<int>(each.status().permissions()), each.is_directory() ? 0755 : 0444);
}

TEST(another_format_is_neither_read_nor_added_to) {
  const Bundle bundle;
  const std::string path = bundle.folder + "/manifest";
  const std::initializer_list<std::pair<std::string, std::string>> cases{
      {"tilelang_torch bundle\nformat 2\n", "'format 2' in place of 'format 1'"},
      {"tilelang_torch bundle\nformat 10\n", "'format 10'"},
      {"tilelang_torch bundle\n", "Run `warm` into a new folder"},
      {"\xff\xfe", "has '' in place of 'tilelang_torch bundle'"}};
  for (const auto& [manifest, message] : cases) {
    fs::remove(path);
    write_file(path, manifest);
    CHECK_THROWS(bundle.hits(), message);
    CHECK_THROWS(prepare_bundle(bundle.folder), message);
  }
}

TEST(a_folder_of_other_things_does_not_become_a_bundle) {
  const Bundle bundle;
  CHECK_THROWS(prepare_bundle(bundle.parent.path()), "has no file `manifest`");
  CHECK_EQUAL(list_folder(bundle.parent.path()).size(), 1U);
}

TEST(a_bundle_that_others_can_change_anywhere_is_refused) {
  const Bundle bundle;
  for (const std::string& path : {bundle.folder, bundle.folder + "/manifest", bundle.entries,
                                  bundle.entry, bundle.entry + "/build"}) {
    fs::permissions(path, fs::perms::group_write, fs::perm_options::add);
    CHECK_THROWS(bundle.hits(), path + " can be written by other users");
    fs::permissions(path, fs::perms::group_write, fs::perm_options::remove);
  }
}

TEST(a_damaged_entry_of_a_bundle_is_named_and_warming_mends_it) {
  const Bundle bundle;
  fs::remove(bundle.entry + "/build");
  write_file(bundle.entry + "/build", "half");
  CHECK_THROWS(bundle.hits(), bundle.entry + " is damaged");
  bundle.add();
  CHECK(bundle.hits());
}

}  // namespace
}  // namespace tlt::jit
