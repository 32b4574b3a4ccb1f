lockstep_tests(models LINK lockstep_engine lockstep_models lockstep_text lockstep_cpu lockstep_cuda GTest::gmock)
