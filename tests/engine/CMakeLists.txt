lockstep_tests(engine LINK lockstep_diagnostics lockstep_text GTest::gmock)
