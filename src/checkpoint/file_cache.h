// The part of the host's memory in which the kernel keeps mapped files.
#pragma once

#include <cstddef>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

namespace lockstep {

using MappedRange = std::span<const std::byte>;

// Which of `ranges` are worth reading ahead of use, in order: all if they fit `available_bytes` with room to spare,
// else what fits half of it. The smallest come first. A row has a part in each range of its shard, so the scales,
// which are a ninth of an NVFP4 table, are half of its reads.
std::vector<MappedRange> ranges_to_warm(std::vector<MappedRange> ranges, size_t available_bytes);

// A thread that reads the ranges into the cache and maps their pages. Destroying it stops it.
std::jthread warm_in_background(std::vector<MappedRange> ranges);

// Takes weights out of the file cache once they are copied. On a GPU that shares the host's memory they would else be
// held twice, and push out the n-gram table. Threads may note at once. The files must outlive it.
class CacheSweeper {
 public:
  CacheSweeper() = default;
  CacheSweeper(const CacheSweeper&) = delete;
  CacheSweeper& operator=(const CacheSweeper&) = delete;
  ~CacheSweeper();

  // Memory that is no mapped file's is passed over.
  void note_copied(MappedRange range);

 private:
  void sweep();

  std::mutex mutex_;
  std::vector<MappedRange> copied_;  // swept ones too: the kernel drops only whole folios, which may span several
  size_t unswept_bytes_ = 0;
};

}  // namespace lockstep
