lockstep_layer(checkpoint OPTIMIZE -O2 LINK lockstep_base nlohmann_json::nlohmann_json)
