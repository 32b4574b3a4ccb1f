find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED)
lockstep_layer(checkpoint OPTIMIZE -O2 LINK lockstep_base nlohmann_json::nlohmann_json CURL::libcurl OpenSSL::Crypto)
