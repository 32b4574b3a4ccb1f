#include "engine/drafts/copy_finder.h"

#include <algorithm>
#include <array>
#include <bit>

namespace lockstep {
namespace {

// The long run tells apart the many places where a short one occurs, as in code.
constexpr std::array kIndexedRuns = {8, CopyFinder::kShortestMatch};
constexpr size_t kMostCopyBuckets = size_t{1} << 19;

int run_before(std::span<const Token> tokens, int source) {
  const int most = std::min(source, CopyFinder::kLongestMatch);
  int length = 0;
  while (length < most && tokens[source - 1 - length] == tokens[tokens.size() - 1 - length]) ++length;
  return length;
}

}  // namespace

void CopyFinder::index(std::span<const Token> tokens) {
  if (ends_.size() < std::min(2 * tokens.size(), kMostCopyBuckets)) {
    ends_.assign(std::min(std::bit_ceil(4 * tokens.size() + 2048), kMostCopyBuckets), 0);
    indexed_ = 0;
  }
  // Only runs that a token follows, so the context's own end is never found.
  for (; indexed_ < std::ssize(tokens); ++indexed_) {
    for (const int run : kIndexedRuns) {
      if (indexed_ >= run) ends_[bucket_of(tokens, indexed_, run)] = indexed_;
    }
  }
}

CopyFinder::Match CopyFinder::find(std::span<const Token> tokens) {
  index(tokens);
  const auto size = static_cast<int>(tokens.size());
  Match best;
  const auto consider = [&](int source) {
    const int length = run_before(tokens, source);
    if (length >= kShortestMatch && length > best.length) best = {source, length};
  };
  if (distance_ > 0) consider(size - distance_);
  for (const int run : kIndexedRuns) {
    if (size >= run) consider(ends_[bucket_of(tokens, size, run)]);
  }
  if (best.length > 0) distance_ = size - best.source;
  return best;
}

size_t CopyFinder::bucket_of(std::span<const Token> tokens, int end, int run) const {
  uint64_t hash = run;
  for (const Token token : tokens.subspan(end - run, run)) {
    hash = (hash + static_cast<uint32_t>(token)) * 0x9E3779B97F4A7C15ULL;
  }
  return (hash >> 40) & (ends_.size() - 1);
}

}  // namespace lockstep
