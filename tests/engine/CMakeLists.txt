lockstep_tests(engine LINK lockstep_diagnostics GTest::gmock)
