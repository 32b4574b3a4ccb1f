cmake_minimum_required(VERSION 3.25)
project(lockstep VERSION 0.1.0 LANGUAGES CXX)

option(LOCKSTEP_CUDA "Build the CUDA backend where nvcc is found" ON)
option(LOCKSTEP_TESTS "Build the tests" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})

include(cmake/dependencies.cmake)
include(cmake/layers.cmake)

foreach(layer base checkpoint text ops backends/cpu backends/cuda models engine contract server cli)
  if(EXISTS ${CMAKE_SOURCE_DIR}/src/${layer}/CMakeLists.txt)
    add_subdirectory(src/${layer})
  endif()
endforeach()

if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
