find_library(HIGHWAY_LIBRARY NAMES libhwy.a hwy REQUIRED)

lockstep_layer(cpu OPTIMIZE -O3 LINK lockstep_ops ${HIGHWAY_LIBRARY})
# Highway includes this file once for each instruction set.
set_source_files_properties(simd/simd.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(LOCKSTEP_SANITIZE)
  # Instrumented, these loops keep their vectors in memory and the tests take many times as long. The contract's gate
  # on bounds watches their writes.
  set_source_files_properties(simd/simd.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
endif()
