lockstep_tests(cuda LINK lockstep_ops GTest::gmock)
