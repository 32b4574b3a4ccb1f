// Outside the device a prefix is kept in pieces: one for each whole page, which prefixes share, and in a recurrent
// model one for its end, with the snapshot and the part-full page. A piece is named by a SHA-256 of all that decides
// its bytes.
#pragma once

#include <atomic>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

namespace lockstep {

inline constexpr size_t kPieceNameDigits = 64;  // with which every name starts

struct PrefixPiece {
  // While it is being read or written, a thread of the folder uses its bytes.
  enum class State { kReady, kReading, kWriting, kLost };

  std::string name;
  std::vector<std::span<std::byte>> parts;  // a block each
  std::atomic<State> state = State::kReady;

  [[nodiscard]] size_t size_bytes() const {
    size_t total = 0;
    for (const std::span<std::byte> part : parts) total += part.size();
    return total;
  }
};

// The names in a sorted map that start with `start`.
template <typename Map>
void add_names_starting(const Map& pieces, const std::string& start, std::vector<std::string>& names) {
  for (auto at = pieces.lower_bound(start); at != pieces.end() && at->first.starts_with(start); ++at)
    names.push_back(at->first);
}

}  // namespace lockstep
