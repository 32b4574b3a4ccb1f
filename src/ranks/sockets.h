// The connections between rank 0 and each other rank.
#pragma once

#include <array>
#include <chrono>
#include <span>
#include <string>

#include "base/descriptor.h"

namespace lockstep {

// One carries rank 0's calls. The other says only that a rank lives, so that nothing can hold it up.
struct RankSockets {
  Descriptor calls;
  Descriptor pulse;
};

// The two ends, for ranks on this machine. No other program can reach them.
std::array<RankSockets, 2> make_local_sockets();

// On that address alone. Both throw an Error for a name that is not known.
Descriptor listen_for_ranks(const std::string& host, int port);
// Tries until it is let in.
Descriptor connect_to_leader(const std::string& host, int port);
Descriptor accept_rank(const Descriptor& listener);

// Both are false if the other side has gone, or has not answered in time.
bool send_whole(const Descriptor& socket, std::span<const std::byte> bytes);
bool receive_whole(const Descriptor& socket, std::span<std::byte> bytes);
// 0 for no limit.
void limit_receiving(const Descriptor& socket, std::chrono::seconds limit);

}  // namespace lockstep
