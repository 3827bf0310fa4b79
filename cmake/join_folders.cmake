# A release compiles each folder as one file, since most of a file's time goes into templates that
# its neighbours use too. CMake's own UNITY_BUILD leaves out a file that has options of its own.

# Replaces a list's sources with their folders: csrc/ir/*.cpp with folders/csrc/ir.cpp.
function(join_folders list_name)
  if(NOT CMAKE_BUILD_TYPE STREQUAL Release)
    return()
  endif()
  list(TRANSFORM ${list_name} REPLACE "/[^/]+$" "" OUTPUT_VARIABLE folders)
  list(REMOVE_DUPLICATES folders)
  foreach(folder IN LISTS folders)
    set(lines ${${list_name}})
    list(FILTER lines INCLUDE REGEX "^${folder}/[^/]+$")
    list(TRANSFORM lines REPLACE "^(csrc|tests/cpp)/(.+)" "#include \"\\2\"\n")
    string(JOIN "" text ${lines})
    file(CONFIGURE OUTPUT "folders/${folder}.cpp" CONTENT "${text}")
  endforeach()
  list(TRANSFORM folders REPLACE ".+" "${PROJECT_BINARY_DIR}/folders/\\0.cpp")
  set(${list_name} ${folders} PARENT_SCOPE)
endfunction()
