// --tp: starts or finds the other ranks.
#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "cli/flags.h"
#include "cli/launch/child.h"
#include "ops/backend.h"

namespace lockstep {

class Checkpoint;

// The backend of one rank, with its place set and no other rank behind it. Throws a UsageError for flags that do not go
// together.
std::unique_ptr<Backend> open_own_backend(const ServeFlags& flags);

// The ranks that one command starts on this machine: threads on the CPU, and a process for each further GPU.
class LocalRanks {
 public:
  LocalRanks() = default;
  LocalRanks(const LocalRanks&) = delete;
  LocalRanks& operator=(const LocalRanks&) = delete;
  ~LocalRanks();

  // Rank 0's backend, over these ranks or over those that come to --master. It must go before this does.
  std::unique_ptr<Backend> lead(const ServeFlags& flags, const Backend& own, const Checkpoint& checkpoint);

 private:
  std::vector<std::unique_ptr<Child>> children_;
  std::vector<std::jthread> threads_;
};

// All that `serve` does on a rank above 0.
void serve_as_follower(const ServeFlags& flags);

}  // namespace lockstep
