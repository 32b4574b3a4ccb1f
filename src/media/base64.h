#pragma once

#include <string>
#include <string_view>

namespace lockstep {

// Of either alphabet, with or without padding and line breaks. Throws an Error that goes on from "it".
std::string decode_base64(std::string_view text);
std::string encode_base64(std::string_view bytes);

}  // namespace lockstep
