# Builds the CUDA backend as plain C++. This folder's headers stand in for the toolkit's and for the PTX wrappers.
find_library(BOOST_CONTEXT_LIBRARY libboost_context.a REQUIRED)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)
target_compile_options(lockstep_kernels PRIVATE -xc++ -O1 -Wall -Werror -Wno-unknown-pragmas -Wno-maybe-uninitialized
                       -ffp-contract=off -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error -g1)
target_include_directories(lockstep_kernels BEFORE PRIVATE ${CMAKE_CURRENT_LIST_DIR})
target_include_directories(lockstep_cuda BEFORE PRIVATE ${CMAKE_CURRENT_LIST_DIR})
target_sources(lockstep_cuda PRIVATE ${CMAKE_CURRENT_LIST_DIR}/threads.cpp ${CMAKE_CURRENT_LIST_DIR}/runtime.cpp)
target_link_libraries(lockstep_cuda PRIVATE ${BOOST_CONTEXT_LIBRARY})

add_library(emulated_nccl SHARED ${CMAKE_CURRENT_LIST_DIR}/nccl.cpp)
target_compile_options(emulated_nccl PRIVATE ${LOCKSTEP_HOST_FLAGS} -O1)
set_target_properties(emulated_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/nccl)
add_dependencies(lockstep_cuda emulated_nccl)
