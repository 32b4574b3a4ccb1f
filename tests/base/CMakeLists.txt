lockstep_tests(base LINK lockstep_base)
