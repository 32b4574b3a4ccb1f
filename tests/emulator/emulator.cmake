# Builds the CUDA backend as plain C++. This folder's headers stand in for the toolkit's and for the PTX wrappers.
find_library(BOOST_CONTEXT_LIBRARY libboost_context.a REQUIRED)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)
target_compile_options(lockstep_kernels PRIVATE -xc++ -O1 -Wall -Werror -Wno-unknown-pragmas -Wno-maybe-uninitialized
                       -ffp-contract=off -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error -g1)
target_include_directories(lockstep_kernels BEFORE PRIVATE ${CMAKE_CURRENT_LIST_DIR})
target_include_directories(lockstep_cuda BEFORE PRIVATE ${CMAKE_CURRENT_LIST_DIR})
target_sources(lockstep_cuda PRIVATE ${CMAKE_CURRENT_LIST_DIR}/threads.cpp ${CMAKE_CURRENT_LIST_DIR}/runtime.cpp)
target_link_libraries(lockstep_cuda PRIVATE ${BOOST_CONTEXT_LIBRARY})
