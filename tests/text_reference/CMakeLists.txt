add_executable(text_probe probe.cpp)
target_compile_options(text_probe PRIVATE ${LOCKSTEP_HOST_FLAGS})
target_link_libraries(text_probe PRIVATE lockstep_text lockstep_checkpoint)
