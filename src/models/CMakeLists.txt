lockstep_layer(models OPTIMIZE -O2 LINK lockstep_ops lockstep_checkpoint)
