#include "media/base64.h"

#include <openssl/evp.h>

#include <algorithm>

#include "base/error.h"
#include "base/numbers.h"

namespace lockstep {

std::string decode_base64(std::string_view text) {
  std::string digits(text.size(), '\0');
  std::ranges::transform(text, digits.begin(), [](char digit) {
    return digit == '-' ? '+' : digit == '_' ? '/' : digit;
  });
  std::erase_if(digits, [](char digit) { return digit == '\n' || digit == '\r' || digit == '='; });
  const size_t size = digits.size() * 3 / 4;
  digits.resize(round_up<size_t>(digits.size(), 4), 'A');
  std::string bytes(digits.size() / 4 * 3, '\0');
  if (EVP_DecodeBlock(reinterpret_cast<uint8_t*>(bytes.data()), reinterpret_cast<const uint8_t*>(digits.data()),
                      static_cast<int>(digits.size())) < 0) {
    fail("it is not base64");
  }
  bytes.resize(size);
  return bytes;
}

std::string encode_base64(std::string_view bytes) {
  std::string digits(4 * ceil_div<size_t>(bytes.size(), 3), '\0');
  EVP_EncodeBlock(reinterpret_cast<uint8_t*>(digits.data()), reinterpret_cast<const uint8_t*>(bytes.data()),
                  static_cast<int>(bytes.size()));
  return digits;
}

}  // namespace lockstep
