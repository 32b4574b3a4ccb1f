lockstep_tests(ops LINK lockstep_contract nlohmann_json::nlohmann_json)
