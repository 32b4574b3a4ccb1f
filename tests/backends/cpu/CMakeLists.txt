lockstep_tests(cpu LINK lockstep_contract lockstep_cpu)
