# commcheck._native_cuda. It links the CUDA runtime statically, and neither libtorch nor the driver.
string(TOUPPER "${COMMCHECK_CUDA}" cuda_choice)
if(cuda_choice STREQUAL "AUTO")
  set(cuda_missing STATUS)
else()
  set(cuda_missing FATAL_ERROR)
endif()

# Toolkits often stay off the PATH.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(COMMCHECK_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
               PATH_SUFFIXES bin)
  set(nvcc "${COMMCHECK_NVCC}")
elseif(CMAKE_CUDA_COMPILER)
  set(nvcc "${CMAKE_CUDA_COMPILER}")
else()
  set(nvcc "$ENV{CUDACXX}")
endif()

# This also finds out whether the toolkit is new enough and accepts the host compiler.
set(probe "${CMAKE_CURRENT_BINARY_DIR}/probe.cu")
file(WRITE "${probe}" "static_assert(__CUDACC_VER_MAJOR__ >= 12, \"CUDA 12 or later is needed\");\n")
set(host_compiler "")
if(CMAKE_CUDA_HOST_COMPILER)
  set(host_compiler "-ccbin=${CMAKE_CUDA_HOST_COMPILER}")
elseif(DEFINED ENV{CUDAHOSTCXX})
  set(host_compiler "-ccbin=$ENV{CUDAHOSTCXX}")
endif()
execute_process(COMMAND "${nvcc}" ${host_compiler} -c "${probe}" -o "${probe}.o"
                RESULT_VARIABLE probe_result ERROR_VARIABLE probe_error)
if(NOT probe_result EQUAL 0)
  message(${cuda_missing} "No CUDA module: no working nvcc (${nvcc}: ${probe_result}) ${probe_error}")
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Machine code for Volta and everything newer that this toolkit knows, and PTX for later GPUs.
  execute_process(COMMAND "${nvcc}" --list-gpu-code OUTPUT_VARIABLE known)
  string(REGEX MATCHALL "7[05]|[89][0-9]|1[0-9][0-9]" known "${known}")
  list(REMOVE_DUPLICATES known)
  list(SORT known COMPARE NATURAL)
  list(POP_BACK known newest)
  list(TRANSFORM known APPEND "-real")
  set(CMAKE_CUDA_ARCHITECTURES ${known} ${newest})
endif()

set(CMAKE_CUDA_COMPILER "${nvcc}")
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

pybind11_add_module(_native_cuda NO_EXTRAS cuda/kernel.cu cuda/launch.cpp cuda/workspace.cpp
                    ../sums/cuda/kernel.cu ../sums/cuda/launch.cpp ../bindings/cuda/module.cpp)
target_include_directories(_native_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(_native_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0>")
target_link_libraries(_native_cuda PRIVATE commcheck_crc32c ${CMAKE_DL_LIBS})
# Keeps this copy of the runtime apart from torch's and CuPy's.
target_link_options(_native_cuda PRIVATE "LINKER:--exclude-libs,ALL")
install(TARGETS _native_cuda DESTINATION commcheck)
