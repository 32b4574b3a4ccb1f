find_package(OpenSSL REQUIRED)
lockstep_layer(base OPTIMIZE -O2 LINK fmt::fmt Threads::Threads OpenSSL::Crypto)
