#include "checkpoint/table_reader.h"

#include <sys/resource.h>

#include <algorithm>
#include <array>

#include "checkpoint/file_cache.h"
#include "checkpoint/integrity/file_hash.h"

namespace lockstep {
namespace {

constexpr int kGatherThreads = 12;
constexpr size_t kRowsInFlight = 32;  // cache misses that overlap
constexpr size_t kRowsInPiece = 256;  // about 30 microseconds: less is not worth waking a thread
constexpr size_t kProbedRows = 32;
// A read takes a hundred times as long as asking for a page that is there, so asking pays at even a few misses in this.
constexpr size_t kWarmStreakRows = 4096;

int64_t disk_blocks_read() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_inblock + usage.ru_majflt;
}

}  // namespace

TableReader::TableReader(const HostTable& table) : table_(table), workers_(kGatherThreads) {
  for (const MappedRange range : table.ranges()) {
    MappedFiles::File* file = range.empty() ? nullptr : MappedFiles::all().holding(range.data());
    if (file == nullptr || std::ranges::find(files_, file) != files_.end()) continue;
    file->is_watched = true;
    files_.push_back(file);
  }
}

void TableReader::confirm() {
  for (MappedFiles::File* file : files_) expect_unchanged(*file);
}

void TableReader::warm(size_t available_bytes) {
  if (table_.is_in_files()) warmer_ = warm_in_background(ranges_to_warm(table_.ranges(), available_bytes));
}

bool TableReader::expects_disk_reads() const { return table_.is_in_files() && rows_since_disk_read_ < kWarmStreakRows; }

void TableReader::gather(std::span<const int64_t> rows, Bf16* out) {
  // The table may have been pushed out of memory since it was last read. A long gather finds out on a few rows.
  const size_t probed = table_.is_in_files() && !expects_disk_reads() && rows.size() > kRowsInPiece ? kProbedRows : 0;
  const size_t rest = rows.size() - probed;
  read(rows.last(probed), out + rest * table_.width());
  read(rows.first(rest), out);
}

void TableReader::read(std::span<const int64_t> rows, Bf16* out) {
  if (rows.empty()) return;
  const int64_t blocks_before = table_.is_in_files() ? disk_blocks_read() : 0;
  if (expects_disk_reads()) {
    workers_.run(rows.size(), kRowsInPiece, [&](size_t first, size_t end) {
      for (size_t i = first; i < end; ++i) table_.read_ahead(table_.locate(rows[i]));
    });
  }
  workers_.run(rows.size(), kRowsInPiece, [&](size_t first, size_t end) {
    std::array<HostTable::RowPlace, kRowsInFlight> places;
    for (size_t i = first; i < end + kRowsInFlight; ++i) {
      HostTable::RowPlace& place = places.at(i % kRowsInFlight);
      if (i >= first + kRowsInFlight) table_.decode(place, out + (i - kRowsInFlight) * table_.width());
      if (i < end) place = table_.locate(rows[i]);
    }
  });
  const bool used_disk = table_.is_in_files() && disk_blocks_read() > blocks_before;
  rows_since_disk_read_ = used_disk ? 0 : rows_since_disk_read_ + rows.size();
}

}  // namespace lockstep
