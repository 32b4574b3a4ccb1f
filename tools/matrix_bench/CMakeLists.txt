# The one program that links cuBLAS. It is built only when named: cmake --build build --target matrix_bench
find_package(CUDAToolkit REQUIRED)
if(TARGET CUDA::cublas)
  add_executable(matrix_bench main.cpp)
  target_compile_options(matrix_bench PRIVATE ${LOCKSTEP_HOST_FLAGS} -O1)
  target_link_libraries(matrix_bench PRIVATE lockstep_cuda lockstep_checkpoint CUDA::cublas CUDA::cudart_static)
endif()
