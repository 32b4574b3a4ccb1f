lockstep_layer(diagnostics LINK lockstep_engine lockstep_models lockstep_cpu lockstep_cuda lockstep_ops)
target_compile_definitions(lockstep_diagnostics PRIVATE LOCKSTEP_TOY="${PROJECT_SOURCE_DIR}/tests/models/flash-next")
