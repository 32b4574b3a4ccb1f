#pragma once

#include <span>
#include <string>
#include <string_view>

#include "base/numbers.h"

namespace lockstep {

// 64 lower-case hexadecimal digits.
std::string sha256_hex(std::string_view bytes);

// A reply's fingerprint: the SHA-256 of its decimal ids joined by commas, the end token included.
std::string token_sha256(std::span<const Token> reply);

inline constexpr int kTokenShaDigits = 12;  // `token_sha` is this many of its first digits

}  // namespace lockstep
