lockstep_tests(ops LINK lockstep_diagnostics GTest::gmock nlohmann_json::nlohmann_json)
