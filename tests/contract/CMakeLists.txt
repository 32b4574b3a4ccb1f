lockstep_tests(contract LINK lockstep_contract)
