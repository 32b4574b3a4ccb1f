add_executable(table_bench main.cpp)
target_compile_options(table_bench PRIVATE ${LOCKSTEP_HOST_FLAGS} -O2)
target_link_libraries(table_bench PRIVATE lockstep_checkpoint)
