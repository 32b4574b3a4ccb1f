lockstep_tests(models LINK lockstep_diagnostics lockstep_text GTest::gmock)
