#include "engine/cache/prefix_key.h"

#include <algorithm>

#include "ops/batch.h"

namespace lockstep {

PrefixKey::PrefixKey(std::vector<Token> tokens, std::string salt, std::span<const PlacedPicture> pictures)
    : tokens_(std::move(tokens)), salt_(std::move(salt)) {
  for (const PlacedPicture& placed : pictures) pictures_.emplace_back(placed.first, placed.picture->digest);
  hashes_.reserve(tokens_.size() / kPageTokens);
  uint64_t hash = 1;
  for (int position = 0; position < size(); ++position) {
    hash = (hash ^ (hash >> 29) ^ static_cast<uint32_t>(tokens_[position])) * 0x9E3779B97F4A7C15ULL;
    if ((position + 1) % kPageTokens == 0) hashes_.push_back(hash);
  }
}

std::string PrefixKey::spelling(int first, int count) const {
  std::string bytes(reinterpret_cast<const char*>(tokens_.data() + first), count * sizeof(Token));
  for (const auto& [start, digest] : pictures_) {
    if (start >= first && start < first + count) bytes += std::to_string(start) + digest;
  }
  return bytes;
}

int PrefixKey::first_other_picture(const PrefixKey& other) const {
  const auto [own, others] = std::ranges::mismatch(pictures_, other.pictures_);
  return std::min(own == pictures_.end() ? size() : own->first,
                  others == other.pictures_.end() ? other.size() : others->first);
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
  return std::min(common, first_other_picture(other));
}

bool PrefixKey::shares(const PrefixKey& other, int length) const {
  return length <= first_other_picture(other) && salt_ == other.salt_ &&
         std::equal(tokens_.begin(), tokens_.begin() + length, other.tokens_.begin());
}

}  // namespace lockstep
