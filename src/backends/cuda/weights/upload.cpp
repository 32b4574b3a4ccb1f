#include "backends/cuda/weights/upload.h"

#include <algorithm>
#include <utility>

#include "base/workers.h"
#include "checkpoint/files.h"

namespace lockstep::cuda {
namespace {

constexpr int kMostReaders = 15;
// Past 64 MiB in all, the buffers leave the processor's cache and reading is a third slower. Each copy leaves the link
// idle for about 3 microseconds, and a second stream to fill those gaps is a tenth slower.
constexpr size_t kBuffers = 8;
constexpr size_t kChunkBytes = size_t{8} << 20;
constexpr size_t kShareBytes = size_t{1} << 20;

// Does `work` with the lock released, and adds its time to `seconds`, which the lock guards.
template <typename Work>
void without(std::unique_lock<std::mutex>& lock, double& seconds, const Work& work) {
  double taken = 0;
  lock.unlock();
  add_time(taken, work);
  lock.lock();
  seconds += taken;
}

}  // namespace

Uploader::Uploader(Context& context) : context_(context) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, 0), "reading the GPU's properties");
  if (properties.integrated != 0) sweeper_.emplace();
  pinned_ = allocate_pinned(kBuffers * kChunkBytes);
  for (size_t buffer = 0; buffer < kBuffers; ++buffer)
    buffers_.push_back({pinned_.data() + buffer * kChunkBytes, create_event()});
  for (Staging& buffer : buffers_) spare_buffers_.push_back(&buffer);
  const int readers = std::clamp(usable_cores() - 1, 2, kMostReaders);  // the caller needs a core too
  for (int reader = 0; reader < readers; ++reader) {
    readers_.emplace_back([this](const std::stop_token& stop) { serve(stop); });
  }
}

Uploader::~Uploader() {
  for (std::jthread& reader : readers_) reader.request_stop();
  readers_.clear();
  cudaStreamSynchronize(queue_.get());
}

std::vector<Uploader::Share> Uploader::share_out(std::span<const Range> ranges, std::byte* to) {
  std::vector<Share> shares;
  std::shared_ptr<Chunk> chunk;
  size_t share_end = 0;
  for (Range range : ranges) {
    while (!range.from.empty()) {
      if (!chunk || range.offset >= chunk->start + kChunkBytes) {
        chunk = std::make_shared<Chunk>(Chunk{.to = to, .start = range.offset});
      }
      if (range.offset >= share_end) {
        shares.push_back({chunk});
        ++chunk->unread_shares;
        share_end = std::min(range.offset + kShareBytes, chunk->start + kChunkBytes);
      }
      const size_t size_bytes = std::min(range.from.size(), share_end - range.offset);
      shares.back().pieces.push_back({range.from.first(size_bytes), range.offset});
      chunk->end = range.offset + size_bytes;
      range = {range.from.subspan(size_bytes), chunk->end};
    }
  }
  return shares;
}

void Uploader::start(std::span<const Range> ranges, std::byte* to) {
  std::vector<Share> shares = share_out(ranges, to);
  const std::lock_guard lock(mutex_);
  size_t& unsent = unsent_.emplace_back(0);
  for (Share& share : shares) {
    if (std::exchange(share.chunk->unsent, &unsent) == nullptr) ++unsent;
    shares_.push_back(std::move(share));
  }
  offered_.notify_all();
}

void Uploader::finish_oldest() {
  {
    std::unique_lock lock(mutex_);
    progressed_.wait(lock, [this] { return failure_ || unsent_.front() == 0; });
    if (failure_) std::rethrow_exception(failure_);
    unsent_.pop_front();
  }
  check(cudaEventRecord(sent_.get(), queue_.get()), "uploading weights");
  check(cudaStreamWaitEvent(context_.queue(), sent_.get(), 0), "uploading weights");
}

LoadTimes Uploader::take_times() {
  const std::lock_guard lock(mutex_);
  const LoadTimes sums = std::exchange(times_, {});
  const auto readers = static_cast<double>(readers_.size());
  return {sums.reading_seconds / readers, sums.waiting_seconds / readers, sums.calling_seconds / readers};
}

void Uploader::serve(const std::stop_token& stop) {
  const auto can_read = [this] {
    return !shares_.empty() && (shares_.front().chunk->buffer != nullptr || !spare_buffers_.empty());
  };
  Lock lock(mutex_);
  try {
    while (offered_.wait(lock, stop, can_read) && !stop.stop_requested()) {
      const Share share = std::move(shares_.front());
      shares_.pop_front();
      read(share, lock);
      if (--share.chunk->unread_shares == 0) send(*share.chunk, lock);
    }
  } catch (...) {
    if (!lock) lock.lock();
    failure_ = std::current_exception();
    progressed_.notify_one();
  }
}

void Uploader::read(const Share& share, Lock& lock) {
  Chunk& chunk = *share.chunk;
  if (chunk.buffer == nullptr) {
    chunk.buffer = spare_buffers_.front();
    spare_buffers_.pop_front();
  }
  const Staging& buffer = *chunk.buffer;
  without(lock, times_.waiting_seconds, [&] { check(cudaEventSynchronize(buffer.copied.get()), "uploading weights"); });
  without(lock, times_.reading_seconds, [&] {
    for (const Range& piece : share.pieces) {
      copy_mapped(piece.from, buffer.pinned + (piece.offset - chunk.start));
      if (sweeper_) sweeper_->note_copied(piece.from);
    }
  });
}

void Uploader::send(const Chunk& chunk, Lock& lock) {
  without(lock, times_.calling_seconds, [&] {
    check(cudaMemcpyAsync(chunk.to + chunk.start, chunk.buffer->pinned, chunk.end - chunk.start, cudaMemcpyHostToDevice,
                          queue_.get()),
          "uploading weights");
    check(cudaEventRecord(chunk.buffer->copied.get(), queue_.get()), "uploading weights");
  });
  spare_buffers_.push_back(chunk.buffer);
  offered_.notify_all();
  if (--*chunk.unsent == 0) progressed_.notify_one();
}

}  // namespace lockstep::cuda
