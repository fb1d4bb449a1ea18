# The checksum library, built by its own CMakeLists.txt, with a driver in place of Python.
cmake_minimum_required(VERSION 3.24)
project(run_variants LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(COMMCHECK_CUDA OFF CACHE STRING "")
add_compile_options(-O2 -Wall -Wextra)
include_directories(../../../csrc)
add_subdirectory(../../../csrc/crc32c crc32c)

add_executable(run_variants run_variants.cpp)
target_link_libraries(run_variants PRIVATE commcheck_crc32c -static)
