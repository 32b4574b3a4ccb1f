#include <gmock/gmock.h>
#include <unistd.h>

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

// The GPU's upload takes 64 MiB at a time.
TEST_F(LoadFromFile, AMatrixOfSeveralUploadWindowsKeepsItsRows) {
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
  Backend& ops = *ops_;
  const MatrixPtr matrix = ops.load({&source, 1}, {});

  std::vector<Row> rows;
  for (Token token = 0; token < kRows; token += token < 4070 ? 37 : 1) rows.push_back({.segment = 0, .token = token});
  const auto count = static_cast<int>(rows.size());
  const Buffer table = ops.allocate(rows.size() * sizeof(Row));
  std::vector<Bf16> found(rows.size() * kColumns);
  const Buffer out = ops.allocate(found.size() * sizeof(Bf16));
  ops.upload(table.data(), rows.data(), table.size_bytes());
  ops.embed(*matrix, {.rows = table.data<Row>(), .row_count = count}, TokenField::kToken,
            {out.data<Bf16>(), count, kColumns, kColumns});
  ops.download(found.data(), out.data(), out.size_bytes());
  ops.wait();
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

}  // namespace
}  // namespace lockstep
