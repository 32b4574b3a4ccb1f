#include "diagnostics/contract/inputs.h"

#include <algorithm>

#include "diagnostics/contract/approx.h"

namespace lockstep::contract {

std::vector<float> Dice::normals(int count, float mean, float deviation) {
  const Recipe recipe{.seed = next(), .mean = mean, .deviation = deviation};
  std::vector<float> values(count);
  for (int at = 0; at < count; ++at) values[at] = recipe_normal(recipe, at);
  return values;
}

void fill_with_noise(uint64_t seed, std::span<Bf16> row) {
  constexpr size_t kStarts = size_t{1} << 21;
  constexpr size_t kLongestPiece = 4096;
  static const std::vector<Bf16> noise = [] {
    const std::vector<float> values = Dice(0).normals(kStarts + kLongestPiece, 0, 1);
    std::vector<Bf16> narrowed(values.size());
    std::ranges::transform(values, narrowed.begin(), to_bf16);
    return narrowed;
  }();
  Dice dice(seed);
  for (size_t at = 0; at < row.size(); at += kLongestPiece) {
    std::copy_n(&noise[dice.next() % kStarts], std::min(kLongestPiece, row.size() - at), &row[at]);
  }
}

void poison(int kind, std::span<Bf16> row) {
  for (Bf16& value : row) {
    const uint16_t patterns[] = {0x7FC1, 0x7F80, static_cast<uint16_t>(value.bits & 0x7F)};
    value.bits = (value.bits & 0x8000) | patterns[kind % 3];
  }
}

std::vector<float> to_floats(std::span<const Bf16> values) {
  std::vector<float> widened(values.size());
  std::ranges::transform(values, widened.begin(), to_float);
  return widened;
}

DrawnNorm::DrawnNorm(Trial& trial, Dice& dice, int width, Norm& loaded, float mean)
    : weight(dice.normals(width, mean, 0.25F)) {
  loaded = {trial.constant("a norm's weight", weight), kNormEpsilon};
}

}  // namespace lockstep::contract
