# The three shared libraries of the Python package.

function(ask_python result interpreter code)
  execute_process(COMMAND "${interpreter}" -c "${code}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

# Finds a package without importing it, which for PyTorch takes seconds.
function(find_python_package result name)
  ask_python(folder "${Python_EXECUTABLE}" "import importlib.util as util
spec = util.find_spec('${name}')
print(spec.submodule_search_locations[0] if spec else '')")
  if(NOT folder)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no ${name}. Install it there, or pass "
                        "-DTLT_EXTENSION=OFF to build only the core.")
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

set(torch_dir "${TLT_TORCH_DIR}")
if(NOT torch_dir)
  find_python_package(torch_dir torch)
endif()
find_python_package(pybind11_dir pybind11)

file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(tilelang_core SHARED "${PROJECT_BINARY_DIR}/empty.cpp")
target_include_directories(tilelang_core PUBLIC csrc "${PROJECT_BINARY_DIR}/generated")
target_link_libraries(tilelang_core PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,core>")
target_link_options(tilelang_core PRIVATE LINKER:-Bsymbolic-functions)

# It has no path to libtorch_cpu.so: whoever loads it has loaded their own PyTorch first.
file(GLOB ops_sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" csrc/ops/*.cpp
     csrc/families/*/ops/*.cpp)
join_folders(ops_sources)
add_library(tilelang_ops SHARED ${ops_sources} ${program_headers})
target_include_directories(tilelang_ops SYSTEM PRIVATE "${torch_dir}/include")
target_compile_definitions(tilelang_ops PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
set_target_properties(tilelang_ops PROPERTIES CXX_VISIBILITY_PRESET hidden)  # As torch::stable is.
target_link_libraries(tilelang_ops PRIVATE tilelang_core "${torch_dir}/lib/libtorch_cpu.so")

file(GLOB module_sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" csrc/python/*.cpp)
join_folders(module_sources)
foreach(interpreter IN ITEMS "${Python_EXECUTABLE}" LISTS TLT_EXTRA_PYTHONS)
  ask_python(headers "${interpreter}" "import sysconfig; print(sysconfig.get_path('include'))")
  ask_python(abi "${interpreter}" "import sysconfig; print(sysconfig.get_config_var('SOABI'))")
  if(NOT EXISTS "${headers}/Python.h")
    message(FATAL_ERROR "${headers} has no Python.h. Install Python's headers (python3-dev).")
  endif()
  set(module "compiler_${abi}")
  add_library(${module} MODULE ${module_sources})
  set_target_properties(${module} PROPERTIES PREFIX "" OUTPUT_NAME "_compiler.${abi}"
                                             CXX_VISIBILITY_PRESET hidden)
  target_include_directories(${module} SYSTEM PRIVATE "${headers}" "${pybind11_dir}/include")
  target_compile_options(${module} PRIVATE -O0)  # Only glue, and pybind11 is slow to optimise.
  target_link_libraries(${module} PRIVATE tilelang_core)
endforeach()
