lockstep_layer(contract LINK lockstep_cpu lockstep_cuda lockstep_ops $<TARGET_NAME_IF_EXISTS:lockstep_models>)
