lockstep_tests(text LINK lockstep_text GTest::gmock)
