cmake_minimum_required(VERSION 3.24)
project(tilelang_from_cpp LANGUAGES CXX)

find_package(Torch REQUIRED)

add_executable(tilelang_from_cpp main.cpp)
target_compile_features(tilelang_from_cpp PRIVATE cxx_std_20)
target_link_libraries(tilelang_from_cpp PRIVATE ${TORCH_LIBRARIES} ${CMAKE_DL_LIBS})
