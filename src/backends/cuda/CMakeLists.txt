option(LOCKSTEP_EMULATE_CUDA "Run the CUDA kernels on the host, slowly, to test them without a GPU" OFF)
set(LOCKSTEP_CUDA_ARCHITECTURES "" CACHE STRING
    "all, or such as 86;120. Empty: the local GPU's, or 90a. 80-on-90 or 120-on-90: that GPU's code for Hopper")

if(LOCKSTEP_CUDA AND NOT LOCKSTEP_EMULATE_CUDA)
  include(${PROJECT_SOURCE_DIR}/cmake/cuda_toolkit.cmake)
  lockstep_gpu_targets(gpu_targets)
  lockstep_find_nvcc("${gpu_targets}")
endif()

if(NOT LOCKSTEP_EMULATE_CUDA AND NOT LOCKSTEP_CUDA_VERSION)
  add_library(lockstep_cuda STATIC absent.cpp driver.cpp)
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
target_link_libraries(lockstep_cuda PUBLIC lockstep_ops PRIVATE ${CMAKE_DL_LIBS})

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

if(NOT gpu_targets)
  set(gpu_targets 90a)
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
# CMake knows this flag from 3.25.2 on, and Debian 12 and Ubuntu 22.04 have older ones.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
if(stand_in GREATER 90)
  # On sm_12x the kernels take the path of sm_90a without wgmma and clusters.
  target_compile_options(lockstep_kernels PRIVATE -gencode=arch=compute_90a,code=sm_90a -U__CUDA_ARCH_FEAT_SM90_ALL)
elseif(stand_in)
  target_compile_options(lockstep_kernels PRIVATE -gencode=arch=compute_${stand_in},code=sm_90)
else()
  foreach(architecture ${gpu_targets})
    string(REGEX REPLACE "^12[01]$" "\\0a" architecture ${architecture})  # for setmaxnreg
    target_compile_options(lockstep_kernels PRIVATE -gencode=arch=compute_${architecture},code=sm_${architecture})
  endforeach()
endif()
if(LOCKSTEP_CUDA_ARCHITECTURES STREQUAL all)
  # The driver compiles this for a GPU that came later. Hopper must never take it: the host would plan for wgmma.
  target_compile_options(lockstep_kernels PRIVATE -gencode=arch=compute_100,code=compute_100 -Xfatbin=-compress-all)
  list(APPEND gpu_targets PTX)
endif()
string(REPLACE ";" " " targets "${gpu_targets}")
string(REPLACE "." " * 1000 + 10 * " release ${LOCKSTEP_CUDA_VERSION})
math(EXPR release "${release}")
set(built LOCKSTEP_CUDA_RELEASE=${release} "LOCKSTEP_CUDA_TARGETS=\"${targets}\"")
set_source_files_properties(driver.cpp PROPERTIES COMPILE_DEFINITIONS "${built}")

set(reporting -Xptxas=-v -Xcompiler=-Wall,-ffp-contract=off)
if(LOCKSTEP_WERROR)
  set(reporting --Werror=all-warnings -Xptxas=-v -Xcompiler=-Wall,-Werror,-ffp-contract=off)
endif()
target_compile_options(lockstep_kernels PRIVATE -O1 --fmad=false --expt-relaxed-constexpr ${reporting})
# fmt 9 does not compile under nvcc as C++20 without these.
target_compile_definitions(lockstep_kernels PRIVATE FMT_CONSTEVAL= FMT_USE_CONSTEXPR=1)
set(launcher sh ${CMAKE_CURRENT_SOURCE_DIR}/ptxas_report.sh keep ${CMAKE_CUDA_COMPILER_LAUNCHER})
set_target_properties(lockstep_kernels PROPERTIES CUDA_STANDARD 20 CUDA_ARCHITECTURES OFF
                                                  CUDA_COMPILER_LAUNCHER "${launcher}")
# The static runtime opens the driver when first called, so the program starts where there is none.
target_link_libraries(lockstep_cuda PRIVATE CUDA::cudart_static)
set_target_properties(lockstep_cuda PROPERTIES LINKER_LANGUAGE CXX)
