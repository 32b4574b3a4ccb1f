#include "base/fingerprint.h"

#include <openssl/sha.h>

#include <array>

#include "base/error.h"

namespace lockstep {

std::string sha256_hex(std::string_view bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  if (SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data()) == nullptr) {
    fail("OpenSSL could not compute a SHA-256");
  }
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string hex;
  for (const unsigned char byte : digest) hex += {kDigits[byte / 16], kDigits[byte % 16]};
  return hex;
}

std::string token_sha256(std::span<const Token> reply) {
  std::string text;
  for (const Token token : reply) {
    if (!text.empty()) text += ',';
    text += std::to_string(static_cast<uint32_t>(token));
  }
  return sha256_hex(text);
}

}  // namespace lockstep
