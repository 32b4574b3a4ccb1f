#include "engine/cache/prefix_key.h"

#include <algorithm>

#include "ops/batch.h"

namespace lockstep {

PrefixKey::PrefixKey(std::vector<Token> tokens, std::string salt) : tokens_(std::move(tokens)), salt_(std::move(salt)) {
  hashes_.reserve(tokens_.size() / kPageTokens);
  uint64_t hash = 1;
  for (int position = 0; position < size(); ++position) {
    hash = (hash ^ (hash >> 29) ^ static_cast<uint32_t>(tokens_[position])) * 0x9E3779B97F4A7C15ULL;
    if ((position + 1) % kPageTokens == 0) hashes_.push_back(hash);
  }
}

int PrefixKey::likely_common(const PrefixKey& other) const {
  if (tokens_[0] != other.tokens_[0] || salt_ != other.salt_) return 0;
  size_t equal_pages = 0;
  for (size_t end = std::min(hashes_.size(), other.hashes_.size()); equal_pages < end;) {
    const size_t page = (equal_pages + end) / 2;
    if (hashes_[page] == other.hashes_[page]) {
      equal_pages = page + 1;
    } else {
      end = page;
    }
  }
  int common = static_cast<int>(equal_pages) * kPageTokens;
  while (common < std::min(size(), other.size()) && tokens_[common] == other.tokens_[common]) ++common;
  return common;
}

bool PrefixKey::shares(const PrefixKey& other, int length) const {
  return length <= std::min(size(), other.size()) && salt_ == other.salt_ &&
         std::equal(tokens_.begin(), tokens_.begin() + length, other.tokens_.begin());
}

}  // namespace lockstep
