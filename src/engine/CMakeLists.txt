lockstep_layer(engine OPTIMIZE -O2 LINK lockstep_ops lockstep_base)
