#include "backends/cuda/upload.h"

#include <algorithm>
#include <utility>

#include "base/workers.h"
#include "checkpoint/files.h"

namespace lockstep::cuda {
namespace {

// Twelve fill a PCIe 5 link from the page cache, and more only contend for the driver.
constexpr int kMostReaders = 12;
constexpr size_t kReaderSlots = 2;
// Smaller chunks cost more calls, and larger ones leave the processor's cache before they are copied.
constexpr size_t kChunkBytes = size_t{2} << 20;

}  // namespace

Uploader::Uploader(Context& context) : context_(context) {
  cudaStream_t created = nullptr;
  check(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking), "creating a stream");
  stream_.reset(created);
  const size_t readers = std::min(kMostReaders, usable_cores());
  pinned_ = allocate_pinned(readers * kReaderSlots * kChunkBytes);
  for (size_t slot = 0; slot < readers * kReaderSlots; ++slot) {
    slots_.push_back({pinned_.data() + slot * kChunkBytes, create_event()});
  }
  for (size_t reader = 0; reader < readers; ++reader) {
    const std::span<Slot> slots = std::span(slots_).subspan(reader * kReaderSlots, kReaderSlots);
    readers_.emplace_back([this, slots](const std::stop_token& stop) { read_chunks(slots, stop); });
  }
}

Uploader::~Uploader() {
  for (std::jthread& reader : readers_) reader.request_stop();
  readers_.clear();
  cudaStreamSynchronize(stream_.get());
}

void Uploader::start(std::span<const Range> ranges, std::byte* to) {
  std::vector<Chunk> chunks;
  size_t chunk_end = 0;
  for (Range range : ranges) {
    while (!range.from.empty()) {
      if (range.offset >= chunk_end) {
        chunks.push_back({.to = to});
        chunk_end = range.offset + kChunkBytes;
      }
      const size_t size_bytes = std::min(range.from.size(), chunk_end - range.offset);
      chunks.back().pieces.push_back({range.from.first(size_bytes), range.offset});
      range = {range.from.subspan(size_bytes), range.offset + size_bytes};
    }
  }
  const std::lock_guard lock(mutex_);
  unsent_.push_back(chunks.size());
  for (Chunk& chunk : chunks) {
    chunk.unsent = &unsent_.back();
    chunks_.push_back(std::move(chunk));
    queued_.notify_one();
  }
}

void Uploader::finish_oldest() {
  {
    std::unique_lock lock(mutex_);
    progressed_.wait(lock, [this] { return failure_ || unsent_.front() == 0; });
    if (failure_) std::rethrow_exception(failure_);
    unsent_.pop_front();
  }
  check(cudaEventRecord(sent_.get(), stream_.get()), "uploading weights");
  check(cudaStreamWaitEvent(context_.stream(), sent_.get(), 0), "uploading weights");
}

LoadTimes Uploader::take_times() {
  const std::lock_guard lock(mutex_);
  const LoadTimes sums = std::exchange(times_, {});
  const auto readers = static_cast<double>(readers_.size());
  return {sums.reading_seconds / readers, sums.waiting_seconds / readers, sums.calling_seconds / readers};
}

void Uploader::read_chunks(std::span<Slot> slots, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  for (size_t turn = 0;; ++turn) {
    queued_.wait(lock, stop, [this] { return !chunks_.empty(); });
    if (stop.stop_requested()) return;
    const Chunk chunk = std::move(chunks_.front());
    chunks_.pop_front();
    lock.unlock();
    try {
      const LoadTimes times = send(chunk, slots[turn % slots.size()]);
      lock.lock();
      times_.reading_seconds += times.reading_seconds;
      times_.waiting_seconds += times.waiting_seconds;
      times_.calling_seconds += times.calling_seconds;
      if (--*chunk.unsent == 0) progressed_.notify_one();
    } catch (...) {
      lock.lock();
      failure_ = std::current_exception();
      progressed_.notify_one();
    }
  }
}

LoadTimes Uploader::send(const Chunk& chunk, Slot& slot) {
  const size_t start = chunk.pieces.front().offset;
  const size_t size_bytes = chunk.pieces.back().offset + chunk.pieces.back().from.size() - start;
  LoadTimes times;
  add_time(times.waiting_seconds, [&] { check(cudaEventSynchronize(slot.copied.get()), "uploading weights"); });
  add_time(times.reading_seconds, [&] {
    for (const Range& piece : chunk.pieces) copy_mapped(piece.from, slot.pinned + (piece.offset - start));
  });
  add_time(times.calling_seconds, [&] {
    check(cudaMemcpyAsync(chunk.to + start, slot.pinned, size_bytes, cudaMemcpyHostToDevice, stream_.get()),
          "uploading weights");
    check(cudaEventRecord(slot.copied.get(), stream_.get()), "uploading weights");
  });
  return times;
}

}  // namespace lockstep::cuda
