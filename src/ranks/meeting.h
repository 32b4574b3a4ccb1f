// How ranks find each other, and learn whether they belong together.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ops/ranks.h"
#include "ranks/sockets.h"

namespace lockstep {

// What must be equal on all ranks, by the name that an error gives it.
using RankFacts = std::map<std::string, std::string>;

struct Followers {
  std::vector<RankSockets> sockets;  // of ranks 1 and up
  int on_this_machine = 1;           // with rank 0
};

// Each of these waits for all ranks, and throws an Error that names a fact which differs.

// Connections that are not a rank's are dropped.
Followers await_followers(const std::string& host, int port, int ranks, const RankFacts& facts);
Followers greet_followers(std::vector<RankSockets> sockets, const RankFacts& facts);

RankSockets find_leader(const std::string& host, int port, int rank, const RankFacts& facts);
RankSockets greet_leader(RankSockets sockets, int rank, const RankFacts& facts);

}  // namespace lockstep
