# setup.py drives this file. To work on the C++ itself:
#
#   cmake -B build -G Ninja -DPython_EXECUTABLE=.venv/bin/python
#   ninja -C build core_tests && build/core_tests   # needs neither PyTorch nor pybind11
#   ninja -C build                                  # puts the libraries in tilelang_torch/
#
#   core ------> core_tests
#     +--------> libtilelang_core.so <---- libtilelang_ops.so   (LibTorch's stable ABI, no Python)
#                (caches and counters) <-- _compiler.*.so       (pybind11, no LibTorch)
cmake_minimum_required(VERSION 3.24)
project(tilelang_torch LANGUAGES CXX)

option(TLT_EXTENSION "Build the operators and the Python module, not only the core" ON)
set(TLT_PACKAGE_DIR "${PROJECT_SOURCE_DIR}/tilelang_torch" CACHE PATH "Where the libraries go")
set(TLT_TORCH_DIR "" CACHE PATH "The `torch` package, if the interpreter does not find it")
set(TLT_EXTRA_PYTHONS "" CACHE STRING "More interpreters to build the Python module for")
set(TLT_SANITIZERS "" CACHE STRING "For core_tests: address,undefined or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${TLT_PACKAGE_DIR}")
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE}")
endif()
set(CMAKE_CXX_FLAGS_RELEASE -O2)
if(NOT CMAKE_BUILD_TYPE)
  add_compile_options(-O1)  # For development: builds sooner than Release, runs nearly as fast.
endif()
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition)
if(TLT_SANITIZERS)
  add_compile_options(-fsanitize=${TLT_SANITIZERS} -fno-sanitize-recover=all -O0 -g1)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${TLT_SANITIZERS})
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
include(cmake/join_folders.cmake)

# ---- Text that the core carries ----

file(GLOB_RECURSE preludes CONFIGURE_DEPENDS csrc/*)
list(FILTER preludes INCLUDE REGEX "/prelude/[^/]+$")
add_custom_command(
  OUTPUT embedded_preludes.cpp
  COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/cmake/embed.py" embedded_prelude
          embedded_preludes.cpp "${PROJECT_SOURCE_DIR}/csrc" "**/prelude/*"
  DEPENDS cmake/embed.py ${preludes}
  VERBATIM)

file(GLOB programs CONFIGURE_DEPENDS kernels/*.py)
file(GLOB tracer CONFIGURE_DEPENDS tilelang_torch/language/*.py)
list(TRANSFORM programs REPLACE ".*/(.*)\\.py$" "${PROJECT_BINARY_DIR}/generated/kernels/\\1.h"
     OUTPUT_VARIABLE program_headers)
add_custom_command(
  OUTPUT ${program_headers}
  COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/tilelang_torch/language/trace_kernels.py"
          generated/kernels ${programs}
  DEPENDS ${programs} ${tracer}
  VERBATIM)

file(GLOB_RECURSE core_files CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" csrc/*.cpp csrc/*.h)
list(FILTER core_files EXCLUDE REGEX "/(ops|python)/")
add_custom_command(
  OUTPUT source_digest.cpp
  COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/cmake/digest.py" source_digest.cpp
          "${PROJECT_SOURCE_DIR}" ${core_files}
  DEPENDS cmake/digest.py ${core_files}
  VERBATIM)

# ---- The core: compiler, runtime, simulator and caches ----

set(core_sources ${core_files})
list(FILTER core_sources EXCLUDE REGEX "\\.h$|/prelude/")
join_folders(core_sources)
add_library(core STATIC ${core_sources} embedded_preludes.cpp ${program_headers}
                        source_digest.cpp)
if(CMAKE_BUILD_TYPE STREQUAL Release)
  # These run once for each key, beside a vendor's compiler. -O2 builds them a third more slowly.
  list(FILTER core_sources INCLUDE REGEX "/folders/csrc/(backends|emit|lowering|passes|schedule)")
  set_source_files_properties(${core_sources} PROPERTIES COMPILE_OPTIONS -O1)
endif()
target_include_directories(core PUBLIC csrc "${PROJECT_BINARY_DIR}/generated")
target_link_libraries(core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" tests/cpp/*.cpp)
if(test_sources)  # A source distribution has none.
  join_folders(test_sources)
  add_executable(core_tests EXCLUDE_FROM_ALL ${test_sources})
  target_include_directories(core_tests PRIVATE tests/cpp)
  target_compile_definitions(core_tests PRIVATE TLT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_link_libraries(core_tests PRIVATE core)
endif()

if(TLT_EXTENSION)
  include(cmake/extension.cmake)
endif()
