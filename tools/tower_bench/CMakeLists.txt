add_executable(tower_bench main.cpp)
target_compile_options(tower_bench PRIVATE ${LOCKSTEP_HOST_FLAGS} -O1)
target_link_libraries(tower_bench PRIVATE lockstep_models lockstep_cpu lockstep_cuda)
