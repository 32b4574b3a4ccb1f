#include <gmock/gmock.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

#include "base/error.h"
#include "checkpoint/files.h"
#include "chosen_backend.h"

namespace lockstep {
namespace {

class LoadFromFile : public BackendTest {
 protected:
  void TearDown() override { std::filesystem::remove(path()); }

  static std::filesystem::path path() {
    return std::filesystem::path(testing::TempDir()) / fmt::format("lockstep-load-{}", getpid());
  }

  // One byte comes first, so that the values are not aligned.
  static Mapping saved(const std::vector<float>& values) {
    std::ofstream(path(), std::ios::binary)
        .put('x')
        .write(reinterpret_cast<const char*>(values.data()), std::ssize(values) * 4);
    return map_file(path());
  }
};

TEST_F(LoadFromFile, AMatrixOfManyUploadChunksKeepsItsRows) {
  constexpr int kRows = 4200;
  constexpr int kColumns = 4104;
  std::vector<float> weights(size_t{kRows} * kColumns);
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = static_cast<float>(recipe_random(1, i) % 251);
  const Mapping file = saved(weights);
  const MatrixSource source{.name = "weights",
                            .format = WeightFormat::kF32,
                            .rows = kRows,
                            .columns = kColumns,
                            .codes = {.mapped = file.data.get() + 1, .size_bytes = file.size_bytes - 1}};
  Backend& backend = *backend_;
  const MatrixPtr matrix = backend.weights.load({&source, 1}, {});

  std::vector<RowInfo> rows;
  for (Token token = 0; token < kRows; token += token < 4070 ? 37 : 1) rows.push_back({.segment = 0, .token = token});
  const auto count = static_cast<int>(rows.size());
  const Buffer table = backend.device.allocate(rows.size() * sizeof(RowInfo));
  std::vector<Bf16> found(rows.size() * kColumns);
  const Buffer out = backend.device.allocate(found.size() * sizeof(Bf16));
  backend.device.upload(table.data(), rows.data(), table.size_bytes());
  backend.ops.run(op::Embed{*matrix,
                            {.rows = table.data<RowInfo>(), .row_count = count},
                            TokenField::kToken,
                            {out.data<Bf16>(), count, kColumns, kColumns}});
  backend.device.download(found.data(), out.data(), out.size_bytes());
  backend.device.wait();
  for (size_t i = 0; i < found.size(); ++i) {
    const size_t token = rows[i / kColumns].token;
    ASSERT_EQ(to_float(found[i]), weights[token * kColumns + i % kColumns]) << "row " << token;
  }
}

TEST_F(LoadFromFile, AFileThatShrinksWhileItIsOpenIsNamed) {
  const Mapping file = saved(std::vector<float>(4096));
  std::filesystem::resize_file(path(), 100);
  std::vector<std::byte> out(file.size_bytes);
  const auto copy = [&] { copy_mapped({file.data.get(), file.size_bytes}, out.data()); };
  EXPECT_THAT(copy, testing::ThrowsMessage<Error>(testing::HasSubstr(path().string() + " was cut off")));
}

class LoadTogether : public LoadFromFile {
 protected:
  static constexpr int kColumns = 4096;

  static MatrixSource rows_of(const Mapping& file, int first, int rows) {
    constexpr size_t kRowBytes = kColumns * sizeof(float);
    return {.name = "weights",
            .format = WeightFormat::kF32,
            .rows = rows,
            .columns = kColumns,
            .codes = {.mapped = file.data.get() + 1 + first * kRowBytes, .size_bytes = rows * kRowBytes}};
  }

  static std::vector<float> numbered_rows(int rows) {
    std::vector<float> weights(static_cast<size_t>(rows) * kColumns);
    for (size_t i = 0; i < weights.size(); ++i) weights[i] = number(static_cast<int>(i / kColumns));
    return weights;
  }

  static float number(int row) { return static_cast<float>(row % 251); }

  std::vector<float> read_row(const Matrix& matrix, Token token) {
    const RowInfo row{.segment = 0, .token = token};
    const Buffer table = backend_->device.allocate(sizeof row);
    std::vector<Bf16> found(kColumns);
    const Buffer out = backend_->device.allocate(kColumns * sizeof(Bf16));
    backend_->device.upload(table.data(), &row, sizeof row);
    backend_->ops.run(op::Embed{matrix,
                                {.rows = table.data<RowInfo>(), .row_count = 1},
                                TokenField::kToken,
                                {out.data<Bf16>(), 1, kColumns, kColumns}});
    backend_->device.download(found.data(), out.data(), out.size_bytes());
    backend_->device.wait();
    std::vector<float> values(kColumns);
    std::ranges::transform(found, values.begin(), [](Bf16 value) { return to_float(value); });
    return values;
  }

  // Matrix i starts at row i of one file.
  void expect_loaded(const std::vector<int>& sizes) {
    const auto count = static_cast<int>(sizes.size());
    const Mapping file = saved(numbered_rows(std::ranges::max(sizes) + count));
    std::vector<MatrixPtr> matrices;
    backend_->weights.load_together([&] {
      for (int i = 0; i < count; ++i) {
        const MatrixSource source = rows_of(file, i, sizes[i]);
        matrices.push_back(backend_->weights.load({&source, 1}, {}));
      }
    });
    for (int i = 0; i < count; ++i) {
      for (const int row : {0, sizes[i] / 2, sizes[i] - 1}) {
        ASSERT_THAT(read_row(*matrices[i], row), testing::Each(number(i + row))) << "matrix " << i << ", row " << row;
      }
    }
  }
};

TEST_F(LoadTogether, OverAThousandMatricesKeepTheirRows) { expect_loaded(std::vector<int>(1100, 1)); }

TEST_F(LoadTogether, MatricesThatLapTheStagingRingOrOutgrowItKeepTheirRows) {
  if (!cuda_is_chosen() || backend_->device.info().name.starts_with("emulated")) GTEST_SKIP() << "it needs a GPU";
  expect_loaded({9000, 3, 15000, 14000, 17000, 17000, 17000, 1, 700, 16000, 5000, 12000, 40, 11000});
}

TEST_F(LoadTogether, CodesThatWereReadAheadAreNotReadAgain) {
  if (!cuda_is_chosen()) GTEST_SKIP() << "the CPU does not read ahead";
  const Mapping file = saved(numbered_rows(400));
  const MatrixSource early = rows_of(file, 0, 300);
  const MatrixSource same_start = rows_of(file, 0, 1);
  const MatrixSource never_loaded = rows_of(file, 300, 100);
  std::vector<MatrixPtr> matrices;
  backend_->weights.load_together([&] {
    for (const MatrixSource& source : {early, never_loaded, early}) backend_->weights.read_ahead(source.codes);
    // More matrices than the loader keeps open, so it finishes every read before these.
    while (matrices.size() < 1100) matrices.push_back(backend_->weights.load({&same_start, 1}, {}));
    std::filesystem::resize_file(path(), 1 + same_start.codes.size_bytes);
    matrices.push_back(backend_->weights.load({&early, 1}, {}));
  });
  EXPECT_THAT(read_row(*matrices.front(), 0), testing::Each(number(0)));
  for (const int row : {0, 150, 299}) EXPECT_THAT(read_row(*matrices.back(), row), testing::Each(number(row)));
}

TEST_F(LoadTogether, AFailureNamesItsCauseAndSpoilsNoLaterLoad) {
  if (!cuda_is_chosen()) GTEST_SKIP() << "the CPU loads each matrix at once";
  const Mapping file = saved(numbered_rows(64));
  const std::vector<std::byte> nans(kColumns, std::byte{0x7F});
  const MatrixSource good = rows_of(file, 0, 64);
  const MatrixSource bad{.name = "spoiled",
                         .format = WeightFormat::kMxfp8,
                         .rows = 1,
                         .columns = kColumns,
                         .codes = {.mapped = nans.data(), .size_bytes = kColumns},
                         .scales = {.mapped = nans.data(), .size_bytes = kColumns / 32}};
  const auto expect_failure = [&](const std::vector<MatrixSource>& sources, const std::string& cause) {
    std::vector<MatrixPtr> matrices;
    const auto loads = [&] {
      backend_->weights.read_ahead(sources.back().codes);
      for (const MatrixSource& source : sources) matrices.push_back(backend_->weights.load({&source, 1}, {}));
    };
    EXPECT_THAT([&] { backend_->weights.load_together(loads); },
                testing::ThrowsMessage<Error>(testing::HasSubstr(cause)));
  };
  expect_failure({good, bad, good}, "spoiled: expected MXFP8 weights with no NaN");
  std::filesystem::resize_file(path(), file.size_bytes / 2);
  expect_failure({good, good}, "was cut off");
  expect_loaded({20, 30});
}

}  // namespace
}  // namespace lockstep
