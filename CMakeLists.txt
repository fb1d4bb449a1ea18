cmake_minimum_required(VERSION 3.24)
project(commcheck LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
include_directories(csrc)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

add_subdirectory(csrc/crc32c)
add_subdirectory(csrc/reduce)

file(GLOB host_sources CONFIGURE_DEPENDS csrc/host/*.cpp csrc/calls/*.cpp)
file(GLOB guard_sources CONFIGURE_DEPENDS csrc/guard/*.cpp)
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
pybind11_add_module(_native NO_EXTRAS ${host_sources} ${guard_sources} ${binding_sources})
target_link_libraries(_native PRIVATE commcheck_crc32c commcheck_reduce pthread rt)
target_sources(_native PRIVATE csrc/sums/bound.cpp csrc/sums/pass.cpp)
file(GLOB link_sources CONFIGURE_DEPENDS csrc/links/*.cpp)
target_sources(_native PRIVATE ${link_sources})
# A wheel holds parts of libstdc++, which must not be mixed with the parts that torch holds.
target_link_options(_native PRIVATE "LINKER:--exclude-libs,ALL")
install(TARGETS _native DESTINATION commcheck)
install(FILES python/commcheck-guard.pth DESTINATION .)
