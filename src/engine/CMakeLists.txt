lockstep_layer(engine OPTIMIZE -O2 LINK lockstep_models lockstep_ops lockstep_base)
