#include "checkpoint/file_cache.h"

#include <unistd.h>

#include <algorithm>

#include "checkpoint/files.h"

namespace lockstep {
namespace {

// The disk is kept a little ahead and no more, so that a row which a pass needs now waits behind little.
void warm_range(MappedRange range, const std::stop_token& stop) {
  constexpr size_t kStepBytes = size_t{128} << 10;  // the kernel cuts longer requests short
  constexpr size_t kLeadBytes = size_t{4} << 20;
  const auto page_bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const volatile std::byte* const data = range.data();
  size_t asked = 0;
  for (size_t at = 0; at < range.size() && !stop.stop_requested(); at += page_bytes) {
    for (; asked < std::min(at + kLeadBytes, range.size()); asked += kStepBytes) {
      start_reading(range.subspan(asked, std::min(kStepBytes, range.size() - asked)));
    }
    [[maybe_unused]] const std::byte touched = data[at];
  }
}

}  // namespace

std::vector<MappedRange> ranges_to_warm(std::vector<MappedRange> ranges, size_t available_bytes) {
  constexpr size_t kSpareBytes = size_t{2} << 30;
  std::ranges::stable_sort(ranges, {}, [](MappedRange range) { return range.size(); });
  size_t total_bytes = 0;
  for (const MappedRange range : ranges) total_bytes += range.size();
  size_t left_bytes = total_bytes + kSpareBytes <= available_bytes ? total_bytes : available_bytes / 2;
  for (MappedRange& range : ranges) {
    range = range.first(std::min(range.size(), left_bytes));
    left_bytes -= range.size();
  }
  std::erase_if(ranges, [](MappedRange range) { return range.empty(); });
  return ranges;
}

std::jthread warm_in_background(std::vector<MappedRange> ranges) {
  return std::jthread([ranges = std::move(ranges)](const std::stop_token& stop) {
    for (const MappedRange range : ranges) warm_range(range, stop);
  });
}

CacheSweeper::~CacheSweeper() { sweep(); }

void CacheSweeper::note_copied(MappedRange range) {
  constexpr size_t kSweptTogetherBytes = size_t{1} << 30;
  if (mapped_file_around(range.data()).empty()) return;
  const std::lock_guard lock(mutex_);
  copied_.push_back(range);
  unswept_bytes_ += range.size();
  if (unswept_bytes_ >= kSweptTogetherBytes) sweep();
}

void CacheSweeper::sweep() {
  constexpr ptrdiff_t kBridgedBytes = 64 << 10;  // norms and scalars, which were read another way
  std::ranges::sort(copied_, {}, [](MappedRange range) { return range.data(); });
  auto kept = copied_.begin();
  for (auto next = copied_.begin(); next != copied_.end();) {
    const MappedRange file = mapped_file_around(next->data());
    const std::byte* const start = next->data();
    const std::byte* end = start + next->size();
    for (++next; next != copied_.end() && next->data() < file.data() + file.size(); ++next) {
      if (next->data() - end > kBridgedBytes) break;
      end = std::max(end, next->data() + next->size());
    }
    *kept = {start, end};
    drop_mapped_from_cache(*kept++);
  }
  copied_.erase(kept, copied_.end());
  unswept_bytes_ = 0;
}

}  // namespace lockstep
