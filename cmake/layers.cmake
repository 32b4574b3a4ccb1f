# No contraction is left to the compiler: a fused multiply-add is written where it is meant.
set(LOCKSTEP_HOST_FLAGS -Wall -Wextra -Wshadow -Werror -Wno-missing-field-initializers -ffp-contract=off)
if(NOT LOCKSTEP_WERROR)
  list(REMOVE_ITEM LOCKSTEP_HOST_FLAGS -Werror)
endif()
if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # GCC takes the .cpp files of a unity build for headers, where anonymous namespaces would be a fault.
  list(APPEND LOCKSTEP_HOST_FLAGS -Wno-subobject-linkage)
endif()

# A static library lockstep_NAME of every .cpp file under the calling folder.
function(lockstep_layer name)
  cmake_parse_arguments(ARG "" "OPTIMIZE" "LINK" ${ARGN})
  if(NOT ARG_OPTIMIZE)
    set(ARG_OPTIMIZE -O1)
  endif()
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(lockstep_${name} STATIC ${sources})
  target_include_directories(lockstep_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(lockstep_${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${LOCKSTEP_HOST_FLAGS};${ARG_OPTIMIZE}>")
  target_link_libraries(lockstep_${name} PUBLIC ${ARG_LINK})
endfunction()

# A GoogleTest program test_NAME of every .cpp file under the calling folder.
function(lockstep_tests name)
  cmake_parse_arguments(ARG "" "" "LINK" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_executable(test_${name} ${sources})
  target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(test_${name} PRIVATE ${LOCKSTEP_HOST_FLAGS})
  target_link_libraries(test_${name} PRIVATE ${ARG_LINK} GTest::gtest_main)
  # Tests name their data relative to the repository's root.
  add_test(NAME ${name} COMMAND test_${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()
