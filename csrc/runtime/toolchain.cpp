#include "runtime/toolchain.h"

#include <dlfcn.h>

#include <map>
#include <memory>
#include <mutex>

#include "runtime/clamps.h"
#include "runtime/library.h"
#include "runtime/resources.h"
#include "runtime/system.h"
#include "support/error.h"

namespace tlt::runtime {
namespace {

using Words = std::vector<std::string>;

[[noreturn]] void compilation_failed(const std::string& compiler, const std::string& log) {
  // ptxas can spill anything but the accumulator of a single wgmma.
  require(log.find("Insufficient registers") == std::string::npos,
          "a gemm's result does not fit the registers of its threads. Use a narrower tile, fewer "
          "threads, or an occupancy of 1.");
  constexpr size_t kLongestLog = 6000;
  // Whole lines, since half of a letter would spoil the message for Python.
  const std::string start =
      log.size() <= kLongestLog ? log : log.substr(0, log.rfind('\n', kLongestLog) + 1);
  fail(compiler, " could not compile a generated kernel. If it is an old release, install a newer ",
       "one; otherwise please report this.\n", start);
}

std::string identity_of(const std::string& path, const Words& options) {
  return cat(file_identity(path), " ", join(options, " "));
}

// ---- Compilers that are libraries ----

/// NVRTC and hipRTC have one interface under two prefixes. Zero means success.
struct CompilerLibrary {
  Library library;
  std::string name;
  std::string prefix;     ///< Of every function.
  std::string code_noun;  ///< In the name of the function that returns the binary.

  template <class... Parameters>
  [[nodiscard]] int call(const std::string& function, Parameters... parameters) const {
    return library.function<int(Parameters...)>(prefix + function)(parameters...);
  }

  /// Reads one of a program's results: first its size, then its bytes.
  [[nodiscard]] std::string fetch(void* program, const std::string& noun) const {
    size_t size = 0;
    if (call(cat("Get", noun, "Size"), program, &size) != 0 || size == 0) return {};
    std::string bytes(size, '\0');
    return call(cat("Get", noun), program, bytes.data()) == 0 ? bytes : std::string();
  }

  [[nodiscard]] Binary compile(const std::string& source, const std::string& file_name,
                               const Words& options) const {
    constexpr const char** kNoHeaders = nullptr;
    void* program = nullptr;
    const int created = call("CreateProgram", &program, source.c_str(), file_name.c_str(), 0,
                             kNoHeaders, kNoHeaders);
    require(created == 0, name, " could not create a program (status ", created, ")");
    const auto destroy = [this](void** handle) { std::ignore = call("DestroyProgram", handle); };
    const std::unique_ptr<void*, decltype(destroy)> owner(&program, destroy);

    std::vector<const char*> words;
    for (const std::string& option : options) words.push_back(option.c_str());
    const int status =
        call("CompileProgram", program, static_cast<int>(words.size()), words.data());
    std::string log = fetch(program, "ProgramLog");
    std::erase(log, '\0');
    std::string code = status == 0 ? fetch(program, code_noun) : "";
    if (code.empty()) compilation_failed(name, cat("status ", status, "\n", log));
    return {std::move(code), std::move(log)};
  }
};

Toolchain library_toolchain(const CompilerLibrary& compiler, const Words& options,
                            const std::string& source_suffix, const std::string& binary_suffix) {
  const auto compile = [=](const std::string& source) {
    return compiler.compile(source, "kernel" + source_suffix, options);
  };
  return {compiler.name, identity_of(compiler.library.path(), options), source_suffix,
          binary_suffix, compile};
}

// ---- Compilers that are programs ----

/// The program that `variable` names, or else the first of `names` that exists.
std::optional<std::string> find_compiler(const char* variable, const Words& names) {
  if (const std::optional<std::string> chosen = environment(variable)) {
    std::optional<std::string> path = find_program(*chosen);
    require(path.has_value(), variable, " is '", *chosen,
            "', which is not a program. Set it to the path of a compiler, or unset it.");
    return path;
  }
  for (const std::string& name : names) {
    if (std::optional<std::string> path = find_program(name)) return path;
  }
  return std::nullopt;
}

Toolchain program_toolchain(const std::string& program, const Words& flags,
                            const std::string& source_suffix, const std::string& binary_suffix) {
  const auto compile = [=](const std::string& source) {
    const TemporaryFolder folder;
    const std::string input = cat(folder.path(), "/kernel", source_suffix);
    const std::string output = cat(folder.path(), "/kernel", binary_suffix);
    write_file(input, source);
    Words command{program};
    command.insert(command.end(), flags.begin(), flags.end());
    command.insert(command.end(), {input, "-o", output});
    ProcessResult result = run_process(command);
    std::optional<std::string> code = read_file(output);
    if (!result.succeeded || !code) compilation_failed(program, result.output);
    return Binary{std::move(*code), std::move(result.output)};
  };
  return {program, identity_of(program, flags), source_suffix, binary_suffix, compile};
}

// ---- AMD's two ----

/// hipRTC crashes on an architecture that is newer than itself, and has no call that lists those it
/// knows. Its file names them.
bool predates(const Library& hiprtc, const std::string& architecture) {
  const std::string file = read_file(hiprtc.path()).value_or("");
  return file.find("gfx90a") != std::string::npos && file.find(architecture) == std::string::npos;
}

std::optional<Toolchain> find_hiprtc(const std::string& architecture, const Words& options,
                                     std::string& refusals) {
  const std::optional<Library> library = Library::find({.variable = "TILELANG_TORCH_HIPRTC",
                                                        .stem = "libhiprtc",
                                                        .releases = {7, 6},
                                                        .function = "hiprtcCompileProgram",
                                                        .toolkit = kRocm,
                                                        .companion = "libamdhip64"},
                                                       &refusals);
  if (!library || predates(*library, architecture)) return std::nullopt;
  return library_toolchain({*library, "hipRTC", "hiprtc", "Code"}, options, ".hip", ".hsaco");
}

std::optional<Toolchain> find_hip_clang(Words options) {
  constexpr int kNewestClang = 30;
  constexpr int kOldestClang = 19;  // The first with the buffer builtins.
  const std::string root = environment(kRocm.variable).value_or(kRocm.usual_root);
  Words names{root + "/llvm/bin/clang", root + "/lib/llvm/bin/clang"};
  for (int release = kNewestClang; release >= kOldestClang; --release) {
    names.push_back(cat("clang-", release));
  }
  names.emplace_back("clang");
  const std::optional<std::string> clang = find_compiler("TILELANG_TORCH_CLANG", names);
  if (!clang) return std::nullopt;
  options.insert(options.end(), {"-x", "hip", "-nogpuinc", "-nogpulib", "--offload-device-only",
                                 "--no-gpu-bundle-output"});
  // A new clang defaults to version 6, which ROCm loads only from 6.3 on.
  options.emplace_back("-mcode-object-version=5");
  return program_toolchain(*clang, options, ".hip", ".hsaco");
}

Toolchain find_hip_compiler(const std::string& architecture, Words options) {
  const std::string choice = environment("TILELANG_TORCH_HIP_COMPILER").value_or("");
  require(choice.empty() || choice == "hiprtc" || choice == "clang",
          "TILELANG_TORCH_HIP_COMPILER is '", choice, "'. Set it to hiprtc or clang, or unset it.");
  options.insert(options.begin(), {"--offload-arch=" + architecture, "-std=c++17", "-O3"});
  // LLVM's vectoriser would gather the arithmetic that we have spread among the MFMAs.
  options.insert(options.end(), {"-mllvm", "-slp-threshold=9999"});
  std::optional<Toolchain> found;
  std::string refusals;
  if (choice != "clang") found = find_hiprtc(architecture, options, refusals);
  if (choice != "hiprtc" && !found) found = find_hip_clang(options);
  if (!found) {
    fail("compiling for ", architecture, " needs ", choice.empty() ? "hipRTC or clang" : choice,
         ", and none was found that knows it. Install ROCm, or clang and lld 19 or later, or set ",
         "TILELANG_TORCH_HIPRTC to the path of libhiprtc.so or TILELANG_TORCH_CLANG to clang's.",
         refusals);
  }
  return *found;
}

/// Whether a compiler's LLVM has an option that takes a 0. An unknown one ends the process that
/// runs LLVM, which under hipRTC is ours. There the option's name is looked for in LLVM's file.
bool knows_option(const Toolchain& compiler, const std::string& architecture,
                  const std::string& option) {
  static std::mutex mutex;
  static std::map<std::string, bool> answers;
  const std::scoped_lock lock(mutex);
  const std::string question = cat(compiler.identity, " ", option);
  if (answers.contains(question)) return answers[question];
  const std::string probe = R"(extern "C" __attribute__((global)) void probe() {})";
  if (compiler.name == "hipRTC") {
    compiler.compile(probe);  // It loads comgr, which is LLVM or links to it.
    const std::optional<Library> comgr = Library::mapped("libamd_comgr");
    const std::string file = comgr ? comgr->file_with("LLVMContextCreate") : "";
    return answers[question] = read_file(file).value_or("").find(option) != std::string::npos;
  }
  try {
    find_hip_compiler(architecture, {"-mllvm", cat("-", option, "=0")}).compile(probe);
    return answers[question] = true;
  } catch (const UserError&) {
    return answers[question] = false;
  }
}

}  // namespace

Toolchain cuda_toolchain(const std::string& architecture) {
  std::string refusals;
  const std::optional<Library> library = Library::find({.variable = "TILELANG_TORCH_NVRTC",
                                                        .stem = "libnvrtc",
                                                        .releases = {13, 12},
                                                        .function = "nvrtcCompileProgram",
                                                        .toolkit = kCudaToolkit},
                                                       &refusals);
  if (!library) {
    fail("compiling for ", architecture, " needs NVRTC, and libnvrtc.so was not found. Run `pip ",
         "install nvidia-cuda-nvrtc`, or set TILELANG_TORCH_NVRTC to the library's path.",
         refusals);
  }
  int major = 0;
  int minor = 0;
  library->function<int(int*, int*)>("nvrtcVersion")(&major, &minor);
  const std::string version = cat(major, ".", minor);
  const std::string path = library->path();
  require(major >= 12, path, " is NVRTC ", version, ", and ", architecture,
          " needs 12.0 or later. Set TILELANG_TORCH_NVRTC to the path of a newer one.");

  // NVRTC opens its companion by name alone, which fails in a wheel unless it is loaded already.
  const std::string folder = path.substr(0, path.rfind('/') + 1);
  dlopen(cat(folder, "libnvrtc-builtins.so.", version).c_str(), RTLD_NOW | RTLD_LOCAL);

  Words options{"-arch=" + architecture, "-std=c++17", "-default-device", "--ptxas-options=-v"};
  // We have our own cache, and need ptxas to run every time, for its log.
  // Nor do we use the runtime's declarations, which take time to parse.
  if (major >= 13) options.insert(options.end(), {"--no-cache", "--minimal"});
  const CompilerLibrary nvrtc{*library, "NVRTC " + version, "nvrtc", "CUBIN"};
  Toolchain toolchain = library_toolchain(nvrtc, options, ".cu", ".cubin");
  if (architecture.starts_with("sm_8")) return toolchain;
  options.emplace_back("--ptxas-options=-O0");
  toolchain.compile = [usual = toolchain.compile, nvrtc, options](const std::string& source) {
    Binary binary = usual(source);
    if (tests_a_clamp(binary.code)) binary = usual(kSeparateClamps + source);
    if (tests_a_clamp(binary.code)) {
      binary = nvrtc.compile(source, "kernel.cu", options);
      binary.log += "Compiled with -O0, since ptxas would test a clamped integer wrongly.\n";
    }
    return binary;
  };
  return toolchain;
}

Toolchain hip_toolchain(const std::string& architecture) {
  Toolchain toolchain = find_hip_compiler(architecture, {});
  toolchain.compile = [architecture, usual = toolchain](const std::string& source) {
    // New LLVMs keep MFMAs' results in VGPRs, and spill them, although the kernel asks for AGPRs.
    const std::string in_agprs = "amdgpu-mfma-vgpr-form";
    Words options;
    if (source.find("schedule_agprs();") != std::string::npos &&
        knows_option(usual, architecture, in_agprs))
      options = {"-mllvm", cat("-", in_agprs, "=0")};
    Binary first =
        (options.empty() ? usual : find_hip_compiler(architecture, options)).compile(source);
    if (!reserves_idle_scratch(first)) return first;
    // LLVM joins a kernel's arguments into runs of scalar registers. If it has to load a run twice,
    // it reserves scratch that it never touches. Joined in another way, they usually fit.
    options.insert(options.end(), {"-mllvm", "-amdgpu-load-store-vectorizer=0"});
    Binary second = find_hip_compiler(architecture, options).compile(source);
    const std::optional<Resources> resources = hip_resources(second);
    return resources && resources->scratch_bytes == 0 ? second : first;
  };
  return toolchain;
}

Toolchain host_toolchain(const std::vector<std::string>& flags) {
  const std::optional<std::string> compiler =
      find_compiler("TILELANG_TORCH_CXX", {"c++", "g++", "clang++"});
  if (!compiler) {
    fail("CPU kernels and the simulator need a C++ compiler, and PATH has no c++, g++ or ",
         "clang++. Install one, or set TILELANG_TORCH_CXX to its path.");
  }
  return program_toolchain(*compiler, flags, ".cpp", ".so");
}

}  // namespace tlt::runtime
