# The code of shared memory and links without Python, for .ci/sanitize.
cmake_minimum_required(VERSION 3.24)
project(stress LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(COMMCHECK_CUDA OFF CACHE STRING "")
set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/../../csrc)
include_directories(${csrc})
add_subdirectory(${csrc}/crc32c crc32c)
add_subdirectory(${csrc}/reduce reduce)

find_package(Threads REQUIRED)
add_executable(stress stress.cpp ${csrc}/host/round.cpp ${csrc}/host/segment.cpp
                      ${csrc}/host/stream.cpp ${csrc}/host/all_reduce.cpp
                      ${csrc}/links/flow.cpp ${csrc}/links/rounds.cpp ${csrc}/links/summary.cpp
                      ${csrc}/links/tree.cpp)
target_link_libraries(stress PRIVATE commcheck_crc32c commcheck_reduce Threads::Threads rt)
target_link_options(stress PRIVATE "LINKER:--wrap=mmap,--wrap=munmap")
