#include <algorithm>
#include <cmath>
#include <vector>

#include "chosen_backend.h"

namespace lockstep {
namespace {

using Subset = BackendTest;

template <typename T>
Buffer on_backend(Backend& backend, const std::vector<T>& values) {
  Buffer buffer = backend.device.allocate(values.size() * sizeof(T));
  backend.device.upload(buffer.data(), values.data(), buffer.size_bytes());
  return buffer;
}

TEST_F(Subset, ACoarseCopyStaysWithinItsBound) {
  constexpr int kRows = 40;
  constexpr int kColumns = 104;
  const std::vector<int32_t> taken = {39, 0, 17, 16, 5, 5, 22, 31};
  const auto count = static_cast<int>(taken.size());

  // Magnitudes differ by up to 2^23 within a row, and row 0 is zeros.
  std::vector<Bf16> weights(size_t{kRows} * kColumns);
  for (size_t i = kColumns; i < weights.size(); ++i) {
    const auto exponent = static_cast<int>(recipe_random(2, i) % 24) - 18;
    weights[i] = to_bf16(std::ldexp(recipe_normal({.seed = 1, .deviation = 1}, i), exponent));
  }
  std::vector<Bf16> identity(size_t{kColumns} * kColumns);
  for (size_t i = 0; i < kColumns; ++i) identity[i * (kColumns + 1)] = to_bf16(1);

  Backend& backend = *backend_;
  const MatrixSource source{
      .name = "weights",
      .rows = kRows,
      .columns = kColumns,
      .codes = {.mapped = reinterpret_cast<const std::byte*>(weights.data()), .size_bytes = 2 * weights.size()}};
  const MatrixPtr full = backend.weights.load({&source, 1}, {});
  const MatrixPtr subset = backend.weights.make_subset(*full, count, Fidelity::kCoarse, RunKind::kReal);
  const Buffer rows = on_backend(backend, taken);
  const Buffer in = on_backend(backend, identity);
  std::vector<Bf16> copied(size_t{kColumns} * count);
  const Buffer out = on_backend(backend, copied);
  backend.weights.fill_subset(*subset, *full, 0, rows.data<int32_t>(), count);
  backend.ops.run(
      op::Linear{*subset, {in.data<Bf16>(), kColumns, kColumns, kColumns}, {out.data<Bf16>(), kColumns, count, count}});
  backend.device.download(copied.data(), out.data(), out.size_bytes());
  backend.device.wait();

  for (int i = 0; i < count; ++i) {
    const auto weight = [&](int column) { return to_float(weights[taken[i] * kColumns + column]); };
    for (int column = 0; column < kColumns; ++column) {
      float largest = 0;
      const int first = column / 32 * 32;
      for (int other = first; other < std::min(first + 32, kColumns); ++other) {
        largest = std::max(largest, std::abs(weight(other)));
      }
      const float bound = std::max(std::abs(weight(column)) / 16, std::ldexp(largest, -17));
      ASSERT_NEAR(to_float(copied[column * count + i]), weight(column), bound) << "row " << i << ", column " << column;
    }
  }
  if (!backend.device.info().is_host) {
    EXPECT_LT(subset->size_bytes(),
              backend.weights.make_subset(*full, count, Fidelity::kExact, RunKind::kReal)->size_bytes());
  }
}

}  // namespace
}  // namespace lockstep
