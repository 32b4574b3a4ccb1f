lockstep_layer(cuda LINK lockstep_ops)
