#pragma once

#include <atomic>
#include <thread>

#include "server/http/bell.h"

namespace lockstep {

// Gives the system back the memory that requests have freed. Left alone, the C library makes eight heaps for each core
// and lets each keep the most that it ever held, so a server with a thread for each connection grows for hours.
// Make it before the threads.
class HeapKeeper {
 public:
  HeapKeeper();

  void note_request() { served_ = true; }

 private:
  std::atomic<bool> served_ = false;
  Bell stop_;
  std::jthread thread_;
};

}  // namespace lockstep
