# Only a variant's own file gets its instruction set; dispatch.cpp chooses among them at run time.
add_library(commcheck_reduce STATIC dispatch.cpp fold.cpp portable.cpp)
set_target_properties(commcheck_reduce PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_link_libraries(commcheck_reduce PUBLIC commcheck_crc32c)
# A fused multiply-add would round differently on the processors that have one.
target_compile_options(commcheck_reduce PRIVATE -ffp-contract=off -fno-trapping-math)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  target_sources(commcheck_reduce PRIVATE avx2.cpp avx512.cpp fused.cpp)
  set_source_files_properties(avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(avx512.cpp PROPERTIES COMPILE_OPTIONS "-mavx512bw;-mavx512vl;-mf16c")
  set_source_files_properties(fused.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mpclmul;-mvpclmulqdq")
endif()
