find_package(OpenSSL REQUIRED)
find_package(simdjson REQUIRED)
lockstep_layer(base OPTIMIZE -O2 LINK fmt::fmt Threads::Threads OpenSSL::Crypto)
target_link_libraries(lockstep_base PRIVATE simdjson::simdjson)
