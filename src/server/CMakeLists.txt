find_package(Boost 1.81 REQUIRED)

lockstep_layer(server LINK lockstep_engine lockstep_text lockstep_checkpoint lockstep_base Boost::headers)
