lockstep_layer(base OPTIMIZE -O2 LINK fmt::fmt Threads::Threads)
