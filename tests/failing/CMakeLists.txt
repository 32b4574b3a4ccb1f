# The real program's objects, with every call of make_cpu_backend(int) led to failing_backend.cpp.
add_executable(failing_lockstep failing_backend.cpp $<TARGET_OBJECTS:lockstep>)
target_include_directories(failing_lockstep PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(failing_lockstep PRIVATE ${LOCKSTEP_HOST_FLAGS})
get_target_property(layers lockstep LINK_LIBRARIES)
target_link_libraries(failing_lockstep PRIVATE ${layers})
target_link_options(failing_lockstep PRIVATE LINKER:--wrap=_ZN8lockstep16make_cpu_backendEi)
