#include "backends/cuda/upload.h"

#include <algorithm>
#include <exception>
#include <mutex>
#include <vector>

#include "checkpoint/files.h"

namespace lockstep::cuda {
namespace {

constexpr int kMostReaders = 16;
// Smaller pieces cost more system calls, and larger ones leave readers idle at a window's end.
constexpr size_t kWindowPieces = 128;

}  // namespace

Uploader::Uploader(Context& context, LoadTimes& times) : context_(context), times_(times) {
  cudaStream_t created = nullptr;
  check(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking), "creating a stream");
  stream_.reset(created);
}

void Uploader::upload(std::span<const Range> ranges, std::byte* to, const Event& vacated) {
  check(cudaStreamWaitEvent(stream_.get(), vacated.get(), 0), "uploading weights");
  const size_t piece_bytes = kWindowBytes / kWindowPieces;
  std::vector<Range> pieces;
  for (const Range& range : ranges) {
    for (size_t start = 0; start < range.from.size(); start += piece_bytes) {
      const Range piece{range.from.subspan(start, std::min(piece_bytes, range.from.size() - start)),
                        range.offset + start};
      if (!pieces.empty() && piece.offset + piece.from.size() > pieces.front().offset + kWindowBytes) {
        send(pieces, to);
        pieces.clear();
      }
      pieces.push_back(piece);
    }
  }
  if (!pieces.empty()) send(pieces, to);
}

void Uploader::send(std::span<const Range> pieces, std::byte* to) {
  if (!readers_) readers_.emplace(kMostReaders);
  Window& window = windows_.at(sent_++ % windows_.size());
  if (!window.pinned) {
    add_time(times_.allocating_seconds, [&] { window = {allocate_pinned(kWindowBytes), create_event()}; });
  }
  add_time(times_.waiting_seconds, [&] { check(cudaEventSynchronize(window.copied.get()), "uploading weights"); });

  const size_t start = pieces.front().offset;
  const size_t size_bytes = pieces.back().offset + pieces.back().from.size() - start;
  std::mutex mutex;
  std::exception_ptr failure;
  const size_t grain = size_bytes <= kWindowBytes / kWindowPieces ? pieces.size() : 1;
  const auto read = [&](size_t first, size_t end) {
    try {
      for (const Range& piece : pieces.subspan(first, end - first)) {
        copy_mapped(piece.from, window.pinned.data() + (piece.offset - start));
      }
    } catch (...) {
      const std::lock_guard lock(mutex);
      failure = std::current_exception();
    }
  };
  add_time(times_.reading_seconds, [&] { readers_->run(pieces.size(), grain, read); });
  if (failure) std::rethrow_exception(failure);
  check(cudaMemcpyAsync(to + start, window.pinned.data(), size_bytes, cudaMemcpyHostToDevice, stream_.get()),
        "uploading weights");
  check(cudaEventRecord(window.copied.get(), stream_.get()), "uploading weights");
  check(cudaStreamWaitEvent(context_.stream(), window.copied.get(), 0), "uploading weights");
}

}  // namespace lockstep::cuda
