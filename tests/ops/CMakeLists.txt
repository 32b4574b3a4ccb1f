lockstep_tests(ops LINK lockstep_contract GTest::gmock nlohmann_json::nlohmann_json)
