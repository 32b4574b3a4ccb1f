#include "diagnostics/matrices/random_trellis.h"

#include <cmath>

namespace lockstep::contract {
namespace {

double value_of_state(Codebook codebook, uint32_t state) {
  if (codebook == Codebook::kMul1) return mul1_value(state);
  const uint32_t product = codebook == Codebook::kMcg ? 0xCBAC1FEDU * state : 89226354U * state + 64248484U;
  const uint32_t halves = (product & 0x8FFF8FFFU) ^ 0x3B603B60U;
  return f16_to_float(to_f16(f16_to_float(halves & 0xFFFF) + f16_to_float(halves >> 16)));
}

// Turns each run of the values that are `step` apart.
void turn_all(std::vector<double>& values, size_t step) {
  for (size_t distance = step; distance < 128 * step; distance *= 2) {
    for (size_t first = 0; first < values.size(); first += 2 * distance) {
      for (size_t at = first; at < first + distance; ++at) {
        const double low = values[at];
        values[at] = low + values[at + distance];
        values[at + distance] = low - values[at + distance];
      }
    }
  }
}

}  // namespace

void choose_trellis_recipes(Dice& dice, MatrixSource& matrix, float deviation) {
  const size_t rows = round_up(matrix.rows, 128);
  const size_t columns = round_up(matrix.columns, 128);
  // F16s of either sign, from 2^exponent to twice that.
  const auto scales = [&](size_t count, int exponent) {
    const Recipe recipe{.seed = dice.next(), .byte_base = static_cast<uint8_t>(4 * (15 + exponent)), .byte_mask = 0x83};
    return ByteSource{nullptr, recipe, 2 * count};
  };
  matrix.format = WeightFormat::kTrellis;
  matrix.codes = {nullptr, Recipe{.seed = dice.next()}, rows * columns * matrix.trellis.half_bits / 16};
  matrix.scales = scales(columns, -1);
  matrix.biases = scales(rows, std::ilogb(deviation));
}

std::vector<float> decode_trellis(const MatrixSource& matrix) {
  const size_t rows = round_up(matrix.rows, 128);
  const size_t columns = round_up(matrix.columns, 128);
  const int ring = 128 * matrix.trellis.half_bits;
  std::vector<double> turned(rows * columns);
  for (size_t tile = 0; tile < turned.size() / 256; ++tile) {
    const std::byte* bytes = matrix.codes.mapped + tile * ring / 8;
    uint32_t state = 0;
    int next = ring - 16;
    for (int p = 0; p < 256; ++p) {
      for (; next < ring + (p + 1) * ring / 256; ++next) {
        const int bit = next % ring;
        state = (state << 1 | (std::to_integer<uint32_t>(bytes[bit / 32 * 4 + 3 - bit % 32 / 8]) >> (7 - bit % 8) & 1));
      }
      const size_t row = tile % (rows / 16) * 16 + p / 32 + 8 * (p / 4 % 2);
      const size_t column = tile / (rows / 16) * 16 + 2 * (p / 8 % 4) + p % 2 + 8 * (p / 2 % 2);
      turned[row * columns + column] = value_of_state(matrix.trellis.codebook, state & 0xFFFF);
    }
  }
  turn_all(turned, 1);
  turn_all(turned, columns);
  std::vector<float> weights(static_cast<size_t>(matrix.rows) * matrix.columns);
  for (size_t at = 0; at < weights.size(); ++at) {
    const size_t row = at / matrix.columns;
    const size_t column = at % matrix.columns;
    weights[at] =
        static_cast<float>(turned[row * columns + column] / 128 * scale_at(matrix.biases.mapped, ScaleType::kF16, row) *
                           scale_at(matrix.scales.mapped, ScaleType::kF16, column));
  }
  return weights;
}

}  // namespace lockstep::contract
