"""Our declarations against the vendors' own headers, and the search for their libraries."""

import importlib.util
import os
import re
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

import stand_ins
from support.helpers import ROOT, each, output_of, start_python
from tilelang_torch import _compiler

ROCM = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
CUDA = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))

# Two types are alike if a call passes them alike. Our void* stands for any handle or structure.
COMPARISON = """
    #include <type_traits>
    template <class Ours, class Theirs>
    constexpr bool alike() {
      if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
        using Pointee = std::remove_pointer_t<Ours>;
        if constexpr (std::is_void_v<Pointee>) return true;
        else return alike<Pointee, std::remove_pointer_t<Theirs>>();
      } else {
        return sizeof(Ours) == sizeof(Theirs) &&
               std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> &&
               std::is_class_v<Ours> == std::is_class_v<Theirs> &&
               !std::is_floating_point_v<Theirs>;
      }
    }
    template <class Driver, class... Ours, class Status, class... Theirs>
    constexpr bool matches(DriverFunction<Driver, Ours...>*, Status (*)(Theirs...)) {
      return alike<int, Status>() && (alike<Ours, Theirs>() && ...);
    }
"""


def folders_with(header, toolkit, backend):
    """Triton, which PyTorch's GPU builds bring, has both vendors' headers. CI unpacks it."""
    installed = importlib.util.find_spec("triton")
    triton = Path(installed.origin).parent if installed else ROOT / "build/headers/triton"
    folders = toolkit / "include", Path("/usr/include"), triton / f"backends/{backend}/include"
    return [folder for folder in folders if (folder / header).exists()]


def check_declarations(launcher, table, header, folder, claims, absent=()):
    """Compiles the launcher beside the header, with an assertion for each function of its table."""
    text = (ROOT / "csrc/runtime" / launcher).read_text()
    functions = re.findall(r'(\w+)\{\s*library,\s*"(\w+)"\}', text)
    assert len(functions) == len(re.findall(r"^  Function<", text, re.M))
    claims = claims + [
        f"matches(static_cast<decltype({table}::{member})*>(nullptr), &{name})"
        for member, name in functions
        if name not in absent
    ]
    source = f'#include "runtime/{launcher}"\n#include <{header}>\nusing namespace tlt::runtime;\n'
    source += COMPARISON + "".join(f"static_assert({claim});\n" for claim in claims)
    flags = ["-std=c++20", "-fsyntax-only", "-w", f"-I{ROOT}/csrc", f"-I{folder}"]
    # The macros leave out HIP's overloads for C++.
    flags += ["-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__", "-x", "c++", "-"]
    command = [_compiler.toolchain("generic").name, *flags]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


def hip_release(folder):
    text = (folder / "hip/hip_version.h").read_text()
    return int(re.search(r"define HIP_VERSION_MAJOR (\d+)", text)[1])


@each("headers", ["with the versioned structure", "older"])
def test_our_hip_declarations(headers, lacking):
    header, older = "hip/hip_runtime_api.h", headers == "older"
    folders = [x for x in folders_with(header, ROCM, "amd") if (hip_release(x) < 6) == older]
    if not folders:
        (pytest.skip if older else lacking)(f"there are no HIP headers {headers}")
    claims = [
        "kNoDevice == hipErrorNoDevice",
        "tlt::runtime::kOutOfMemory == hipErrorOutOfMemory",
        "kHostToDevice == hipMemcpyHostToDevice",
        "kDeviceToHost == hipMemcpyDeviceToHost",
        "tlt::runtime::kRelaxedCaptureMode == hipStreamCaptureModeRelaxed",
        "std::is_same_v<decltype(hipGetErrorString(hipSuccess)), const char*>",
    ]
    absent = ["hipGetDevicePropertiesR0600"] if older else []
    fields = {"name": "name", "compute_units": "multiProcessorCount", "architecture": "gcnArchName"}
    fields["largest_grid"] = "maxGridSize"
    for ours, theirs in () if older else fields.items():
        claims += [
            f"offsetof(DeviceProperties, {ours}) == offsetof(hipDeviceProp_tR0600, {theirs})",
            f"sizeof(DeviceProperties::{ours}) == sizeof(hipDeviceProp_tR0600::{theirs})",
        ]
    for folder in folders:
        check_declarations("hip_launcher.cpp", "Hip", header, folder, claims, absent)


def test_our_cuda_declarations(lacking):
    folders = folders_with("cuda.h", CUDA, "nvidia")
    if not folders:
        lacking("there is no cuda.h")
    claims = [
        "tlt::runtime::kRelaxedCaptureMode == CU_STREAM_CAPTURE_MODE_RELAXED",
        "tlt::runtime::kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY",
        "kMayStartEarly.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION",
        "sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute)",
        "offsetof(LaunchAttribute, value) == offsetof(CUlaunchAttribute, value)",
        "offsetof(LaunchConfig, shared_bytes) == offsetof(CUlaunchConfig, sharedMemBytes)",
        "offsetof(LaunchConfig, attribute_count) == offsetof(CUlaunchConfig, numAttrs)",
    ]
    check_declarations("cuda_launcher.cpp", "Cuda", "cuda.h", folders[0], claims)


DESCRIBE_THE_RUNTIME = """
    try:
        print(_compiler.Gpu("hip").driver)
    except RuntimeError as error:
        print(error)
"""


def without_pytorch(code, **environment):
    """The output of code that has our compiler module alone, and none of our settings."""
    prologue = f"import ctypes, sys; sys.path.append({str(stand_ins.PACKAGE)!r})\n"
    prologue += "import _compiler\n"
    unset = dict.fromkeys(["TILELANG_TORCH_HIP_RUNTIME", "TILELANG_TORCH_HIPRTC"], "")
    return output_of(start_python("-c", prologue + textwrap.dedent(code), **unset | environment))


def test_the_real_hip_runtime_has_our_functions(lacking):
    folders = [ROCM / "lib", Path(os.environ.get("TILELANG_TORCH_HIPRTC", "/")).parent]
    libraries = [path for folder in folders for path in folder.glob("libamdhip64.so.[6-9]")]
    if not libraries:
        lacking("there is no HIP runtime of ROCm 6 or later")
    # Loaded first, since it may bring a newer libstdc++ than the system's.
    output = without_pytorch(DESCRIBE_THE_RUNTIME, LD_PRELOAD=libraries[0])
    assert re.search(r"^HIP [6-9]\.|finds no AMD GPU", output)


@pytest.fixture
def install(tmp_path):
    """Puts a library at a path under tmp_path: the stand-in for HIP's, else an unrelated one."""

    def install(name):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        is_hip = path.name.startswith("libamdhip64")
        return shutil.copy(stand_ins.hip_runtime() if is_hip else stand_ins.cuda_driver(), path)

    return install


@pytest.mark.parametrize(
    ("wanted", "preloaded"),
    [
        pytest.param("site/torch/lib/libamdhip64.so", False, id="bundled in the wheel"),
        pytest.param("site/_rocm_sdk_core/lib/libamdhip64.so.7", False, id="ROCm as a wheel"),
        pytest.param("elsewhere/libamdhip64.so.6", True, id="loaded by PyTorch"),
    ],
)
def test_pytorchs_hip_runtime_is_preferred_to_the_systems(install, tmp_path, wanted, preloaded):
    install("rocm/lib/libamdhip64.so.7")
    loaded = [install("site/torch/lib/libtorch_cpu.so"), install(wanted)][: 1 + preloaded]
    code = f"list(map(ctypes.CDLL, {list(map(str, loaded))})); print(_compiler.Gpu('hip').driver)"
    folder = tmp_path / "rocm"
    assert wanted in without_pytorch(code, ROCM_PATH=folder, LD_LIBRARY_PATH=folder / "lib")


def test_a_known_release_is_preferred_to_an_unversioned_name(install, tmp_path):
    unversioned, _ = install("system/libamdhip64.so"), install("rocm/lib/libamdhip64.so.6")
    settings = {"ROCM_PATH": tmp_path / "rocm", "LD_LIBRARY_PATH": unversioned.parent}
    assert re.search(r"libamdhip64\.so\.[67]", without_pytorch(DESCRIBE_THE_RUNTIME, **settings))


# For each library: the variable of its toolkit, and code that makes us load it.
LIBRARIES = {
    "libamdhip64": ("ROCM_PATH", "_compiler.Gpu('hip')"),
    "libhiprtc": ("ROCM_PATH", "_compiler.toolchain('gfx942')"),
    "libnvrtc": ("CUDA_HOME", "_compiler.toolchain('sm_90a')"),
}


def search_for(stem, root, system):
    """The copies that are then in the process, and any error."""
    variable, call = LIBRARIES[stem]
    code = f"""
        try:
            {call}
        except RuntimeError as error:
            print(error)
        print("MAPS", open("/proc/self/maps").read())
    """
    settings = {variable: root, "LD_LIBRARY_PATH": system, "TILELANG_TORCH_NVRTC": ""}
    output = without_pytorch(code, TILELANG_TORCH_HIP_COMPILER="hiprtc", **settings)
    error, _, maps = output.partition("MAPS")
    return set(re.findall(rf"\S*/{stem}\S*", maps)), error


@pytest.mark.parametrize(
    ("stem", "systems", "toolkits", "is_taken"),
    [
        ("libamdhip64", ".so.7", ".so.6", True),
        ("libamdhip64", ".so.6", ".so", True),
        ("libamdhip64", ".so.7", ".so.10", True),
        ("libhiprtc", ".so.7", ".so.6.4.60404", True),
        ("libnvrtc", ".so.13", ".so.12", True),
        ("libnvrtc", ".so.13", ".so.11.2", False),  # Too old.
    ],
)
def test_the_named_toolkit_is_preferred_to_the_system(
    install, tmp_path, stem, systems, toolkits, is_taken
):
    copies = install(f"system/{stem}{systems}"), install(f"toolkit/lib/{stem}{toolkits}")
    loaded, _ = search_for(stem, tmp_path / "toolkit", tmp_path / "system")
    assert loaded == {str(copies[is_taken])}


@each("stem", list(LIBRARIES))
def test_a_broken_toolkit_is_reported_and_not_replaced(install, tmp_path, stem):
    name = stem + (".so.13" if stem == "libnvrtc" else ".so.7")
    install(f"system/{name}")
    install(f"toolkit/lib/{name}").write_text("no library")
    loaded, error = search_for(stem, tmp_path / "toolkit", tmp_path / "system")
    assert not loaded
    assert re.search(rf"toolkit/lib/{name} cannot be loaded: .*\nUnset {LIBRARIES[stem][0]}", error)


def test_the_copy_that_pytorch_links_to_wins_over_an_earlier_one(install, tmp_path):
    earlier, wanted = install("system/libamdhip64.so.6"), install("wheel/libamdhip64-1a2b.so.7")
    torch_hip = tmp_path / "libtorch_hip.so"
    linking = ["-shared", "-Wl,--no-as-needed", wanted, "-o", torch_hip]
    subprocess.run([_compiler.toolchain("generic").name, *linking], check=True)
    code = f"ctypes.CDLL({str(earlier)!r}); ctypes.CDLL({str(torch_hip)!r})\n"
    assert str(wanted) in without_pytorch(code + "print(_compiler.Gpu('hip').driver)")


def test_hiprtc_comes_from_the_release_that_pytorch_loaded(install, tmp_path):
    runtime, wanted = install("release/libamdhip64.so.6"), install("release/libhiprtc.so.6")
    install("rocm/lib/libhiprtc.so.7")
    code = f"""
        ctypes.CDLL({str(runtime)!r})
        _compiler.toolchain("gfx942")
        print(open("/proc/self/maps").read())
    """
    settings = {"ROCM_PATH": tmp_path / "rocm", "TILELANG_TORCH_HIP_COMPILER": "hiprtc"}
    assert set(re.findall(r"\S*libhiprtc\S*", without_pytorch(code, **settings))) == {str(wanted)}
