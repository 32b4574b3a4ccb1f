add_executable(grammar_probe probe.cpp)
target_compile_options(grammar_probe PRIVATE ${LOCKSTEP_HOST_FLAGS})
target_link_libraries(grammar_probe PRIVATE lockstep_text)
