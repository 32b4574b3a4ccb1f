// Runs a kernel on the host: one block at a time, each GPU thread a fiber. A warp runs as far as it can before the next
// one starts, in alternating order, and asynchronous copies land as late as they may, so that missing barriers show.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x_ = 1, unsigned y_ = 1, unsigned z_ = 1) : x(x_), y(y_), z(z_) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

void run_grid(dim3 grid, int threads, size_t shared_bytes, const std::function<void()>& kernel);
[[noreturn]] void crash(const char* cause);

unsigned char* dynamic_shared();
void note_wait();

// `threads` 0 means all that have not returned. Gives the sum of their votes.
int sync_block(int barrier, int threads, int vote);

struct alignas(16) Offer {
  unsigned char bytes[32];
};
// Gives what each thread of the warp offered, valid until this thread's next exchange. A thread that has returned
// offers zeros.
const Offer* exchange(unsigned mask, const void* offer, size_t size_bytes);

template <typename T>
struct Offers {
  const Offer* all;
  const T& operator[](unsigned thread) const { return *reinterpret_cast<const T*>(all[thread].bytes); }
};

template <typename T>
Offers<T> exchange(const T& offer, unsigned mask = 0xFFFFFFFFU) {
  static_assert(sizeof(T) <= sizeof(Offer));
  return {exchange(mask, &offer, sizeof(T))};
}

void queue_copy(void* to, const void* from, size_t size_bytes);  // zeros if `from` is null
int commit_copies();                                             // gives the number of this thread's groups so far
void land_copies(int pending_groups);
void land_copies_of(unsigned thread_index, int groups);

// Lets other threads run, for a thread that polls.
void pause();
// Tells the scheduler that something that others poll has changed.
void note_progress();

}  // namespace emulator
