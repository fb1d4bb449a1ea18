# The checksum and reduction libraries, built by their own CMakeLists.txt, with drivers in place of Python.
cmake_minimum_required(VERSION 3.24)
project(run_variants LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(COMMCHECK_CUDA OFF CACHE STRING "")
add_compile_options(-O2 -Wall -Wextra)
include_directories(../../../csrc)
add_subdirectory(../../../csrc/crc32c crc32c)

add_executable(run_variants run_variants.cpp)
target_link_libraries(run_variants PRIVATE commcheck_crc32c -static)

add_subdirectory(../../../csrc/reduce reduce EXCLUDE_FROM_ALL)
add_executable(run_folds EXCLUDE_FROM_ALL run_folds.cpp)
target_compile_options(commcheck_reduce PRIVATE -O3)
target_link_libraries(run_folds PRIVATE commcheck_reduce -static)
