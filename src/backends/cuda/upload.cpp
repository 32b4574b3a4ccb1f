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

void Uploader::upload(std::span<const Range> ranges, std::byte* to) {
  const size_t piece_bytes = window_bytes_ / kWindowPieces;
  std::vector<Range> pieces;
  for (const Range& range : ranges) {
    for (size_t start = 0; start < range.from.size(); start += piece_bytes) {
      const Range piece{range.from.subspan(start, std::min(piece_bytes, range.from.size() - start)),
                        range.offset + start};
      if (!pieces.empty() && piece.offset + piece.from.size() > pieces.front().offset + window_bytes_) {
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
  if (!window.pinned) window = {allocate_pinned(window_bytes_), create_event()};
  check(cudaEventSynchronize(window.copied.get()), "uploading weights");

  const size_t start = pieces.front().offset;
  const size_t size_bytes = pieces.back().offset + pieces.back().from.size() - start;
  std::mutex mutex;
  std::exception_ptr failure;
  const size_t grain = size_bytes <= window_bytes_ / kWindowPieces ? pieces.size() : 1;
  readers_->run(pieces.size(), grain, [&](size_t first, size_t end) {
    try {
      for (const Range& piece : pieces.subspan(first, end - first)) {
        copy_mapped(piece.from, window.pinned.data() + (piece.offset - start));
      }
    } catch (...) {
      const std::lock_guard lock(mutex);
      failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
  check(cudaMemcpyAsync(to + start, window.pinned.data(), size_bytes, cudaMemcpyHostToDevice, context_.stream()),
        "uploading weights");
  check(cudaEventRecord(window.copied.get(), context_.stream()), "uploading weights");
}

}  // namespace lockstep::cuda
