// The part of NCCL that the backend uses, between emulated GPUs on one machine. A gather is work on a stream, so graphs
// record it.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <string>

#include "cuda_runtime.h"

namespace {

using Ticket = std::array<char, 128>;
constexpr size_t kPieceBytes = size_t{1} << 20;
constexpr int kSystemError = 2;
constexpr int kInvalidArgument = 4;

struct Board {
  std::atomic<uint64_t> arrivals;
  std::array<size_t, 4> sizes;
  std::array<std::array<char, kPieceBytes>, 4> pieces;
};

struct Group {
  Board* board;
  int ranks;
  int rank;
  uint64_t awaited = 0;
  std::atomic<int> error = 0;

  void meet() {
    awaited += ranks;
    ++board->arrivals;
    while (board->arrivals < awaited && error == 0) usleep(20);
  }

  void gather(const char* own, char* all, size_t size_bytes) {
    for (size_t at = 0; at < size_bytes; at += kPieceBytes) {
      const size_t piece = std::min(kPieceBytes, size_bytes - at);
      board->sizes.at(rank) = size_bytes;
      std::memcpy(board->pieces.at(rank).data(), own + at, piece);
      meet();
      for (int other = 0; other < ranks; ++other) {
        if (board->sizes.at(other) != size_bytes) error = kInvalidArgument;
        std::memcpy(all + other * size_bytes + at, board->pieces.at(other).data(), piece);
      }
      meet();
    }
  }
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int ncclGetVersion(int* version) {
  *version = 22800;
  return 0;
}

int ncclGetUniqueId(Ticket* ticket) {
  const int file = memfd_create("nccl", MFD_CLOEXEC);
  ("/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file)).copy(ticket->data(), ticket->size() - 1);
  return ftruncate(file, sizeof(Board)) == 0 ? 0 : kSystemError;
}

int ncclCommInitRank(Group** group, int ranks, Ticket ticket, int rank) {
  void* board = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, open(ticket.data(), O_RDWR), 0);
  if (board == MAP_FAILED) return kSystemError;
  *group = new Group{static_cast<Board*>(board), ranks, rank};
  (*group)->meet();
  return 0;
}

int ncclAllGather(const char* own, char* all, size_t count, int type, Group* group, cudaStream_t stream) {
  return type == 1 ? stream->run([=] { group->gather(own, all, count); }) : kInvalidArgument;
}

int ncclCommGetAsyncError(Group* group, int* error) {
  *error = group->error;
  return 0;
}

int ncclCommAbort(Group* group) {
  group->error = kSystemError;
  return 0;
}

const char* ncclGetErrorString(int error) { return error == kInvalidArgument ? "invalid argument" : "system error"; }
}
// NOLINTEND(readability-identifier-naming)
