// The n-gram table's way from the disk. These count pages and faults; tools/table_bench times them.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "base/error.h"
#include "base/host_memory.h"
#include "checkpoint/file_cache.h"
#include "checkpoint/formats/safetensors.h"
#include "checkpoint/scratch_folder.h"
#include "checkpoint/table_reader.h"

namespace lockstep {
namespace {

constexpr int kTableWidth = 128;
constexpr size_t kTableRowBytes = kTableWidth * sizeof(Bf16);

// A BF16 table in a file, where each of the `marked` rows is filled with a byte of its own and the rest are holes.
class TableOnDisk : public testing::Test {
 protected:
  static int mark(int64_t row) { return static_cast<int>(row % 251) + 1; }

  static std::vector<int64_t> spread(int64_t count, int64_t step, int64_t first = 0) {
    std::vector<int64_t> rows(count);
    for (int64_t i = 0; i < count; ++i) rows[i] = first + i * step;
    return rows;
  }

  void create(int64_t rows, const std::vector<int64_t>& marked) {
    std::string header =
        fmt::format(R"({{"t.weight": {{"dtype": "BF16", "shape": [{}, {}], "data_offsets": [0, {}]}}}})", rows,
                    kTableWidth, rows * kTableRowBytes);
    const uint64_t header_bytes = kTableRowBytes - sizeof header_bytes;
    header.resize(header_bytes, ' ');
    std::ofstream file(file_);
    file.write(reinterpret_cast<const char*>(&header_bytes), sizeof header_bytes) << header;
    for (const int64_t row : marked) {
      file.seekp((row + 1) * kTableRowBytes) << std::string(kTableRowBytes, static_cast<char>(mark(row)));
    }
    file.close();
    std::filesystem::resize_file(file_, (rows + 1) * kTableRowBytes);
    tensors_ = open_safetensors(scratch_.path);
    table_.emplace(tensors_, "t", kTableWidth).open(tensors_);
  }

  [[nodiscard]] std::span<std::byte> mapping() const {
    const MappedRange rows = table_->ranges().front();
    return {const_cast<std::byte*>(rows.data()) - kTableRowBytes, rows.size() + kTableRowBytes};
  }

  [[nodiscard]] size_t resident_bytes() const {
    std::vector<unsigned char> pages(ceil_div(mapping().size(), page_bytes_));
    if (mincore(mapping().data(), mapping().size(), pages.data()) != 0) return mapping().size();
    return std::ranges::count_if(pages, [](unsigned char page) { return (page & 1) != 0; }) * page_bytes_;
  }

  // False where the system will not do it.
  [[nodiscard]] bool evict() const {
    madvise(mapping().data(), mapping().size(), MADV_DONTNEED);
    const int descriptor = open(file_.c_str(), O_RDONLY | O_CLOEXEC);
    fsync(descriptor);
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
    close(descriptor);
    return resident_bytes() < mapping().size() / 100;
  }

  // Checks the rows, and returns how many page faults had to start a read of their own.
  static int64_t gather(TableReader& reader, const std::vector<int64_t>& rows) {
    std::vector<Bf16> values(rows.size() * kTableWidth);
    rusage before{};
    rusage after{};
    getrusage(RUSAGE_SELF, &before);
    reader.gather(rows, values.data());
    getrusage(RUSAGE_SELF, &after);
    size_t wrong = 0;
    for (size_t i = 0; i < values.size(); ++i) wrong += values[i].bits == mark(rows[i / kTableWidth]) * 0x101 ? 0 : 1;
    EXPECT_EQ(wrong, 0);
    return after.ru_majflt - before.ru_majflt;
  }

  const size_t page_bytes_ = sysconf(_SC_PAGESIZE);
  const int64_t page_rows_ = static_cast<int64_t>(page_bytes_ / kTableRowBytes);
  ScratchFolder scratch_;
  std::filesystem::path file_ = scratch_.path / kSingleShardFile;
  TensorStore tensors_;
  std::optional<HostTable> table_;
};

TEST_F(TableOnDisk, CopiedWeightsLeaveTheCacheAndTheRestStays) {
  constexpr size_t kMebibyte = size_t{1} << 20;
  constexpr size_t kPieceBytes = 1000;  // less than a page, so that only joined pieces free any
  create(16 * kMebibyte / kTableRowBytes, {5});
  if (!evict()) GTEST_SKIP() << "the file cannot be put out of memory here";
  std::vector<std::byte> copy(mapping().size());
  copy_mapped(mapping(), copy.data());
  ASSERT_GE(resident_bytes(), 16 * kMebibyte);
  {
    CacheSweeper sweeper;
    sweeper.note_copied(copy);
    for (size_t at = 8 * kMebibyte; at >= kPieceBytes; at -= kPieceBytes) {
      sweeper.note_copied(mapping().subspan(at - kPieceBytes, kPieceBytes));
    }
  }
  EXPECT_GE(resident_bytes(), 8 * kMebibyte);
  EXPECT_LE(resident_bytes(), 11 * kMebibyte);
  EXPECT_TRUE(std::ranges::equal(copy, mapping()));
}

TEST_F(TableOnDisk, ATableLargerThanMemoryIsReadInPlace) {
  const auto rows = static_cast<int64_t>(2 * host_memory().total_bytes / kTableRowBytes);
  const std::vector<int64_t> wanted = spread(300, rows / 300);
  create(rows, wanted);
  TableReader reader(*table_);
  gather(reader, wanted);
}

TEST_F(TableOnDisk, ColdRowsAreAskedForTogetherAndBringNoNeighbours) {
  const std::vector<int64_t> wanted = spread(1000, 8 * page_rows_);
  create(8000 * page_rows_, wanted);
  if (!evict()) GTEST_SKIP() << "the file cannot be put out of memory here";
  const size_t resident_before = resident_bytes();
  TableReader reader(*table_);
  EXPECT_LT(gather(reader, wanted), 100);
  EXPECT_LE(resident_bytes() - resident_before, 1000 * page_bytes_);
}

TEST_F(TableOnDisk, AskingEndsWhenWarmAndStartsAgainWithinAGather) {
  const std::vector<int64_t> wanted = spread(1000, 8 * page_rows_);
  create(8000 * page_rows_, wanted);
  TableReader reader(*table_);
  for (int pass = 0; pass < 12; ++pass) gather(reader, wanted);
  EXPECT_FALSE(reader.expects_disk_reads());
  if (!evict()) GTEST_SKIP() << "the file cannot be put out of memory here";
  EXPECT_LT(gather(reader, wanted), 100);
  EXPECT_TRUE(reader.expects_disk_reads());
}

TEST_F(TableOnDisk, WarmingReadsWhatThereIsRoomFor) {
  create(65536, {});
  if (!evict()) GTEST_SKIP() << "the file cannot be put out of memory here";
  warm_in_background(ranges_to_warm(table_->ranges(), table_->size_bytes())).join();
  EXPECT_NEAR(static_cast<double>(resident_bytes()) / static_cast<double>(table_->size_bytes()), 0.5, 0.02);
  warm_in_background(ranges_to_warm(table_->ranges(), size_t{1} << 40)).join();
  EXPECT_GE(resident_bytes(), table_->size_bytes());
}

TEST(TableWarming, TakesTheScalesFirst) {
  const std::vector<std::byte> bytes(180);
  const MappedRange all = bytes;
  const auto chosen = ranges_to_warm({all.first(80), all.subspan(80, 10), all.subspan(90, 80), all.last(10)}, 60);
  ASSERT_EQ(chosen.size(), 3);
  EXPECT_EQ(chosen[0].data(), &bytes[80]);
  EXPECT_EQ(chosen[1].data(), &bytes[170]);
  EXPECT_EQ(chosen[2].size(), 10);
}

}  // namespace
}  // namespace lockstep
