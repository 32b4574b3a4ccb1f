#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/numbers.h"
#include "media/picture.h"

namespace lockstep {

// Tokens and pictures under a salt, with a running hash at each page, so that long prefixes compare in logarithmic
// time.
class PrefixKey {
 public:
  PrefixKey(std::vector<Token> tokens, std::string salt, std::span<const PlacedPicture> pictures = {});

  // The bytes of these tokens, and of the digests of the pictures that start among them.
  [[nodiscard]] std::string spelling(int first, int count) const;
  [[nodiscard]] const std::string& salt() const { return salt_; }
  [[nodiscard]] int size() const { return static_cast<int>(tokens_.size()); }

  // How many first tokens are equal, trusting the hashes; 0 under another salt.
  [[nodiscard]] int likely_common(const PrefixKey& other) const;
  // Whether the first `length` are, token by token. Nothing is resumed on a hash alone.
  [[nodiscard]] bool shares(const PrefixKey& other, int length) const;

 private:
  // Where the first picture starts that only one of the two has.
  [[nodiscard]] int first_other_picture(const PrefixKey& other) const;

  std::vector<Token> tokens_;
  std::string salt_;
  std::vector<std::pair<int, std::string>> pictures_;  // the start and the digest
  std::vector<uint64_t> hashes_;                       // of the tokens through each whole page
};
using PrefixKeyPtr = std::shared_ptr<const PrefixKey>;

}  // namespace lockstep
