cmake_minimum_required(VERSION 3.22)
project(lockstep VERSION 0.1.0 LANGUAGES CXX)

option(LOCKSTEP_CUDA "Build the CUDA backend where nvcc is found" ON)
option(LOCKSTEP_TESTS "Build the tests" ON)
option(LOCKSTEP_WERROR "Fail on a compiler's warning, as ./check does" OFF)
set(LOCKSTEP_SANITIZE OFF CACHE STRING "Check host code: ON for addresses and undefined behaviour, or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})

# Programs look first where the build and the tarball keep their libraries. The old kind of run path also holds for the
# libraries' own libraries.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN/lib" "$ORIGIN/../lib/lockstep")
add_link_options(LINKER:--disable-new-dtags)

if(LOCKSTEP_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  if(LOCKSTEP_SANITIZE STREQUAL thread)
    set(sanitizers -fsanitize=thread)
  endif()
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-g1;-D_GLIBCXX_ASSERTIONS>")
  add_link_options(${sanitizers})
endif()

include(cmake/dependencies.cmake)
include(cmake/layers.cmake)

foreach(layer base media checkpoint text ops backends/cpu backends/cuda models ranks engine diagnostics server cli)
  if(EXISTS ${CMAKE_SOURCE_DIR}/src/${layer}/CMakeLists.txt)
    add_subdirectory(src/${layer})
  endif()
endforeach()

add_subdirectory(tools/table_bench EXCLUDE_FROM_ALL)
add_subdirectory(tools/tower_bench EXCLUDE_FROM_ALL)
if(TARGET lockstep_kernels AND NOT LOCKSTEP_EMULATE_CUDA)
  add_subdirectory(tools/matrix_bench EXCLUDE_FROM_ALL)
endif()

# build/lockstep and build/lib together start on a Linux that lacks the packages they were built with.
add_custom_command(
  OUTPUT lib/.bundled
  COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:lockstep> -DLIBRARIES=${CMAKE_BINARY_DIR}/lib
          -P ${PROJECT_SOURCE_DIR}/cmake/bundle.cmake
  COMMAND ${CMAKE_COMMAND} -E touch lib/.bundled
  DEPENDS lockstep cmake/bundle.cmake
  VERBATIM)
if(NOT CMAKE_CROSSCOMPILING)
  add_custom_target(bundle ALL DEPENDS lib/.bundled)
endif()

include(cmake/install.cmake)

if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
