lockstep_tests(server LINK lockstep_server nlohmann_json::nlohmann_json)
