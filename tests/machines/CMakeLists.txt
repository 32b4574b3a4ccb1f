lockstep_tests(machines LINK lockstep_cuda GTest::gmock)
