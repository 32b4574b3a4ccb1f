lockstep_layer(ops OPTIMIZE -O2 LINK lockstep_base)
