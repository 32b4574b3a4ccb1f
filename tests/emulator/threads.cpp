#include "threads.h"

#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

namespace fibers = boost::context;

constexpr size_t kSharedBytes = 256 << 10;
constexpr size_t kGuardBytes = 4096;
constexpr unsigned char kDirt = 0xFF;  // NaN in every float type

struct Copy {
  void* to;
  const void* from;
  size_t size_bytes;
  int group;
};

struct GpuThread {
  fibers::fiber self;
  fibers::fiber scheduler;
  bool returned = false;
  bool waited = false;
  std::deque<Copy> copies;
  int groups = 0;
};

struct Barrier {
  int arrived = 0;
  int votes = 0;
  unsigned generation = 0;
  std::array<int, 2> results{};

  void release() {
    results[generation++ % 2] = std::exchange(votes, 0);
    arrived = 0;
  }
};

struct Warp {
  Barrier barrier;
  int alive = 0;
  std::array<std::array<Offer, 32>, 2> offers{};
};

struct Block {
  std::deque<GpuThread> threads;  // kept from launch to launch
  std::array<Warp, 32> warps;
  std::array<Barrier, 16> barriers;
  int alive = 0;
  uint64_t progress = 0;
  const std::function<void()>* kernel = nullptr;
  alignas(1024) std::array<unsigned char, kSharedBytes> shared;
};

// Never destroyed: its fibers are still suspended at exit.
Block& block = *new Block;

GpuThread& current() { return block.threads[threadIdx.x]; }

int arrive(Barrier& barrier, int expected, int vote) {
  const unsigned generation = barrier.generation;
  ++block.progress;
  barrier.votes += vote;
  if (++barrier.arrived == expected) barrier.release();
  while (barrier.generation == generation) pause();
  return barrier.results[generation % 2];
}

void retire() {
  GpuThread& thread = current();
  if (!thread.waited) crash("a thread returned without Turn::wait");
  thread.returned = true;
  ++block.progress;
  Warp& warp = block.warps[threadIdx.x / 32];
  if (--warp.alive == warp.barrier.arrived && warp.alive > 0) warp.barrier.release();
  if (--block.alive == block.barriers[0].arrived && block.alive > 0) block.barriers[0].release();
}

void add_thread() {
  block.threads.emplace_back().self =
      fibers::fiber(std::allocator_arg, fibers::fixedsize_stack(128 << 10), [](fibers::fiber&& scheduler) {
        current().scheduler = std::move(scheduler);
        while (block.kernel != nullptr) {
          (*block.kernel)();
          retire();
          pause();
        }
        return std::move(current().scheduler);
      });
}

void run_warp(int warp, int threads, bool backwards) {
  const int first = warp * 32;
  const int count = std::min(32, threads - first);
  for (uint64_t before = block.progress - 1; before != block.progress;) {
    before = block.progress;
    for (int i = 0; i < count; ++i) {
      threadIdx.x = first + (backwards ? count - 1 - i : i);
      GpuThread& thread = current();
      if (!thread.returned) thread.self = std::move(thread.self).resume();
    }
  }
}

void run_block(int threads, size_t shared_bytes, bool backwards) {
  const int warps = (threads + 31) / 32;
  std::memset(block.shared.data(), kDirt, shared_bytes + kGuardBytes);
  block.alive = threads;
  for (int i = 0; i < threads; ++i) {
    GpuThread& thread = block.threads[i];
    thread.returned = thread.waited = false;
    thread.copies.clear();
  }
  for (int i = 0; i < warps; ++i) block.warps[i].alive = std::min(32, threads - 32 * i);
  while (block.alive > 0) {
    const uint64_t before = block.progress;
    for (int i = 0; i < warps; ++i) run_warp(backwards ? warps - 1 - i : i, threads, backwards);
    if (block.progress == before) crash("threads wait for each other at different barriers");
  }
  const unsigned char* guard = block.shared.data() + shared_bytes;
  if (std::count(guard, guard + kGuardBytes, kDirt) != kGuardBytes) crash("a write past the end of shared memory");
}

}  // namespace

void run_grid(dim3 grid, int threads, size_t shared_bytes, const std::function<void()>& kernel) {
  if (grid.y > 65535 || grid.z > 65535 || threads > 1024) crash("the launch is too large");
  while (static_cast<int>(block.threads.size()) < threads) add_thread();
  gridDim = grid;
  blockDim = dim3(threads);
  threadIdx = dim3(0, 0, 0);
  block.kernel = &kernel;
  static bool backwards = false;
  for (unsigned z = 0; z < grid.z; ++z) {
    for (unsigned y = 0; y < grid.y; ++y) {
      for (unsigned x = 0; x < grid.x; ++x) {
        blockIdx = dim3(x, y, z);
        backwards = !backwards;
        run_block(threads, shared_bytes, backwards);
      }
    }
  }
}

void crash(const char* cause) {
  std::fprintf(stderr, "emulated GPU: block (%u, %u, %u), thread %u: %s\n", blockIdx.x, blockIdx.y, blockIdx.z,
               threadIdx.x, cause);
  std::abort();
}

unsigned char* dynamic_shared() { return block.shared.data(); }

void note_wait() { current().waited = true; }

void note_progress() { ++block.progress; }

void pause() {
  GpuThread& thread = current();
  thread.scheduler = std::move(thread.scheduler).resume();
}

int sync_block(int barrier, int threads, int vote) {
  return arrive(block.barriers.at(barrier), threads == 0 ? block.alive : threads, vote);
}

const Offer* exchange(unsigned mask, const void* offer, size_t size_bytes) {
  if (mask != 0xFFFFFFFFU) crash("only exchanges of a whole warp are emulated");
  Warp& warp = block.warps[threadIdx.x / 32];
  std::array<Offer, 32>& offers = warp.offers[warp.barrier.generation % 2];
  if (warp.barrier.arrived == 0) offers = {};
  std::memcpy(offers[threadIdx.x % 32].bytes, offer, size_bytes);
  arrive(warp.barrier, warp.alive, 0);
  return offers.data();
}

void queue_copy(void* to, const void* from, size_t size_bytes) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 16 != 0) crash("a misaligned copy");
  std::memset(to, kDirt, size_bytes);
  current().copies.push_back({to, from, size_bytes, current().groups});
}

int commit_copies() { return ++current().groups; }

void land_copies(int pending_groups) { land_copies_of(threadIdx.x, current().groups - pending_groups); }

void land_copies_of(unsigned thread_index, int groups) {
  GpuThread& thread = block.threads[thread_index];
  for (; !thread.copies.empty() && thread.copies.front().group < groups; thread.copies.pop_front()) {
    const Copy& copy = thread.copies.front();
    if (copy.from == nullptr) {
      std::memset(copy.to, 0, copy.size_bytes);
    } else {
      std::memcpy(copy.to, copy.from, copy.size_bytes);
    }
  }
}

}  // namespace emulator
