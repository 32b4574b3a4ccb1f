lockstep_layer(contract LINK lockstep_engine lockstep_models lockstep_cpu lockstep_cuda lockstep_ops)
target_compile_definitions(lockstep_contract PRIVATE LOCKSTEP_TOY="${PROJECT_SOURCE_DIR}/tests/models/flash-next")
