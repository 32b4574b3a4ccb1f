option(LOCKSTEP_EMULATE_CUDA "Run the CUDA kernels on the host, slowly, to test them without a GPU" OFF)
set(LOCKSTEP_CUDA_ARCHITECTURES "" CACHE STRING
    "Such as 80;86;89;90a;120;121. Empty: the local GPU's, or 90a. 80-on-90 or 120-on-90: that GPU's code for Hopper")

if(LOCKSTEP_CUDA AND NOT LOCKSTEP_EMULATE_CUDA)
  find_program(CMAKE_CUDA_COMPILER nvcc PATHS /usr/local/cuda/bin ENV CUDA_HOME PATH_SUFFIXES bin)
endif()

if(NOT LOCKSTEP_EMULATE_CUDA AND NOT (LOCKSTEP_CUDA AND CMAKE_CUDA_COMPILER))
  add_library(lockstep_cuda STATIC absent.cpp)
  target_compile_options(lockstep_cuda PRIVATE ${LOCKSTEP_HOST_FLAGS})
  target_link_libraries(lockstep_cuda PUBLIC lockstep_ops)
  return()
endif()

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS *.cu)
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER host_sources EXCLUDE REGEX "absent\\.cpp$")
set(report ${CMAKE_CURRENT_BINARY_DIR}/ptxas_report.cpp)
set_source_files_properties(${report} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(lockstep_kernels OBJECT ${kernel_sources})
set_target_properties(lockstep_kernels PROPERTIES UNITY_BUILD OFF)
target_link_libraries(lockstep_kernels PRIVATE lockstep_ops)
add_library(lockstep_cuda STATIC ${host_sources} ${report} $<TARGET_OBJECTS:lockstep_kernels>)
target_compile_options(lockstep_cuda PRIVATE ${LOCKSTEP_HOST_FLAGS} -O1)
target_link_libraries(lockstep_cuda PUBLIC lockstep_ops)

set(stand_in 0)
if(LOCKSTEP_CUDA_ARCHITECTURES MATCHES "^(8[069]|12[01])-on-90$")
  set(stand_in ${CMAKE_MATCH_1})
elseif(LOCKSTEP_CUDA_ARCHITECTURES MATCHES "-on-")
  message(FATAL_ERROR "LOCKSTEP_CUDA_ARCHITECTURES: expected 80-on-90 or 120-on-90 alone, "
                      "found ${LOCKSTEP_CUDA_ARCHITECTURES}")
endif()
target_compile_definitions(lockstep_cuda PRIVATE LOCKSTEP_CUDA_STAND_IN=${stand_in})

add_custom_command(
  OUTPUT ${report}
  COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/ptxas_report.sh collect ${report} $<TARGET_OBJECTS:lockstep_kernels>
  DEPENDS lockstep_kernels $<TARGET_OBJECTS:lockstep_kernels> ptxas_report.sh
  COMMAND_EXPAND_LISTS VERBATIM)

if(LOCKSTEP_EMULATE_CUDA)
  include(${PROJECT_SOURCE_DIR}/tests/emulator/emulator.cmake)
  return()
endif()

set(architectures ${LOCKSTEP_CUDA_ARCHITECTURES})
if(NOT architectures)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" architectures "${capabilities}")
  string(REPLACE "." "" architectures "${architectures}")
  list(REMOVE_DUPLICATES architectures)
  list(FILTER architectures EXCLUDE REGEX "^[1-7].$")
endif()
if(NOT architectures)
  set(architectures 90)
endif()
list(TRANSFORM architectures REPLACE "^90$" "90a")

set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
# CMake knows this flag from 3.25.2 on, and Debian 12 has 3.25.1.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
if(stand_in)
  # The kernels take one path on all of sm_8x. On sm_12x they take that of sm_90, which lacks the wgmma of sm_90a.
  string(REGEX REPLACE "^12.$" "90" path ${stand_in})
  target_compile_options(lockstep_kernels PRIVATE -gencode=arch=compute_${path},code=sm_90)
else()
  foreach(architecture ${architectures})
    target_compile_options(lockstep_kernels PRIVATE -gencode=arch=compute_${architecture},code=sm_${architecture})
  endforeach()
endif()
target_compile_options(lockstep_kernels PRIVATE -O1 --fmad=false --expt-relaxed-constexpr
                       --Werror=all-warnings -Xptxas=-v -Xcompiler=-Wall,-Werror,-ffp-contract=off)
# fmt 9 does not compile under nvcc as C++20 without these.
target_compile_definitions(lockstep_kernels PRIVATE FMT_CONSTEVAL= FMT_USE_CONSTEXPR=1)
set(launcher sh ${CMAKE_CURRENT_SOURCE_DIR}/ptxas_report.sh keep ${CMAKE_CUDA_COMPILER_LAUNCHER})
set_target_properties(lockstep_kernels PROPERTIES CUDA_STANDARD 20 CUDA_ARCHITECTURES OFF
                                                  CUDA_COMPILER_LAUNCHER "${launcher}")
# The static runtime opens the driver when first called, so the program starts where there is none.
target_link_libraries(lockstep_cuda PRIVATE CUDA::cudart_static)
set_target_properties(lockstep_cuda PROPERTIES LINKER_LANGUAGE CXX)
