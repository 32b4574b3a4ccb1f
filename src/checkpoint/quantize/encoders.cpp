#include "checkpoint/quantize/encoders.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "checkpoint/formats/matrices.h"

namespace lockstep {
namespace {

constexpr int kLargestE4m3Code = 0x7E;
constexpr size_t kLargestAffineGroup = 128;

// For 0 <= value < 2^23: the sum has no room for a fraction, so it rounds to nearest, ties to even.
float round_to_whole(float value) { return value + 0x1p23F - 0x1p23F; }

using FourFloats [[gnu::vector_size(16)]] = float;
using FourWords [[gnu::vector_size(16)]] = int32_t;

// The same trick: E2M1 steps by half of the power of two at or below a magnitude, and by 0.5 under 1.
FourFloats round_to_e2m1(FourFloats magnitudes) {
  const FourFloats held = magnitudes < kLargestE2m1 ? magnitudes : kLargestE2m1;
  const FourWords powers = std::bit_cast<FourWords>(held > 1.0F ? held : 1.0F) & 0x7F800000;
  const FourFloats lift = std::bit_cast<FourFloats>(powers) * 0x1p22F;
  return held + lift - lift;
}

// A group's magnitudes, over the global scale.
using Nvfp4Magnitudes = std::array<FourFloats, kNvfp4Group / 4>;

// The candidates map the largest value to between about 4 and 7. Near 4 the steps at the top are finer.
uint8_t best_nvfp4_scale(const Nvfp4Magnitudes& group, float largest) {
  constexpr int kCandidates = 8;
  const int first = std::clamp(to_e4m3(largest / kLargestE2m1) - 2, 1, kLargestE4m3Code - kCandidates + 1);
  std::array<float, kCandidates> errors{};
  for (int i = 0; i < kCandidates; ++i) {
    const float scale = e4m3_to_float(static_cast<uint8_t>(first + i));
    FourFloats squares{};
    for (const FourFloats magnitudes : group) {
      const FourFloats misses = round_to_e2m1(magnitudes * (1 / scale)) * scale - magnitudes;
      squares += misses * misses;
    }
    errors[i] = squares[0] + squares[1] + (squares[2] + squares[3]);
  }
  return static_cast<uint8_t>(first + (std::ranges::min_element(errors) - errors.begin()));
}

// A group's codes under a scale and a bias, which are rounded first, as they will be stored.
struct AffineFit {
  AffineFit(std::span<const float> group, float top_code, float wanted_scale, float wanted_bias)
      : scale(round_to_bf16(wanted_scale)), bias(round_to_bf16(wanted_bias)) {
    const float inverse = std::isnormal(scale) ? 1 / scale : 0;
    for (size_t i = 0; i < group.size(); ++i) {
      codes[i] = round_to_whole(std::min(std::max(0.0F, (group[i] - bias) * inverse), top_code));
      const float miss = scale * codes[i] + bias - group[i];
      error += miss * miss;
    }
  }

  // The line through the values against these codes.
  [[nodiscard]] AffineFit refit(std::span<const float> group, float top_code) const {
    double code_sum = 0;
    double square_sum = 0;
    double value_sum = 0;
    double product_sum = 0;
    for (size_t i = 0; i < group.size(); ++i) {
      code_sum += codes[i];
      square_sum += codes[i] * codes[i];
      value_sum += group[i];
      product_sum += double{codes[i]} * group[i];
    }
    const auto count = static_cast<double>(group.size());
    const double spread = count * square_sum - code_sum * code_sum;
    if (spread == 0) return *this;
    const float slope = round_to_bf16(static_cast<float>((count * product_sum - code_sum * value_sum) / spread));
    return {group, top_code, slope, static_cast<float>((value_sum - slope * code_sum) / count)};
  }

  float scale;
  float bias;
  float error = 0;
  std::array<float, kLargestAffineGroup> codes;
};

}  // namespace

float largest_magnitude(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

uint8_t to_e4m3(float value) {
  constexpr uint32_t kExponentShift = (127 - 7) << 3;
  const uint32_t sign = bits_of(value) >> 24 & 0x80U;
  const float magnitude = std::min(std::abs(value), kLargestE4m3);
  if (magnitude < 0x1p-6F) return sign | static_cast<uint32_t>(round_to_whole(magnitude * 0x1p9F));
  const uint32_t bits = bits_of(magnitude);
  return sign | (((bits + 0x7FFFFU + (bits >> 20 & 1U)) >> 20) - kExponentShift);
}

void encode_nvfp4(std::span<const float> values, float global_scale, uint8_t* codes, uint8_t* scales) {
  constexpr std::array<uint8_t, 13> kCodes = {0, 1, 2, 3, 4, 0, 5, 0, 6, 0, 0, 0, 7};  // by twice the magnitude
  for (size_t start = 0; start < values.size(); start += kNvfp4Group) {
    const std::span<const float> group = values.subspan(start, kNvfp4Group);
    Nvfp4Magnitudes magnitudes;
    std::memcpy(magnitudes.data(), group.data(), sizeof magnitudes);
    for (FourFloats& four : magnitudes) four = (four < 0.0F ? -four : four) / global_scale;
    *scales = best_nvfp4_scale(magnitudes, largest_magnitude(group) / global_scale);
    const float scale = e4m3_to_float(*scales++);
    for (FourFloats& four : magnitudes) four = round_to_e2m1(four / scale);
    const auto code = [&](size_t i) {
      return kCodes[static_cast<int>(2 * magnitudes[i / 4][i % 4])] | bits_of(group[i]) >> 31 << 3;
    };
    for (size_t i = 0; i < group.size(); i += 2) *codes++ = code(i) | code(i + 1) << 4;
  }
}

void encode_mxfp8(std::span<const float> values, uint8_t* codes, uint8_t* scales) {
  for (size_t start = 0; start < values.size(); start += kMxfp8Group) {
    const std::span<const float> group = values.subspan(start, kMxfp8Group);
    // A float's exponent is its E8M0 code; any fraction rounds it up.
    *scales = static_cast<uint8_t>((bits_of(largest_magnitude(group) / kLargestE4m3) + 0x7FFFFFU) >> 23);
    encode_fp8(group, e8m0_to_float(*scales++), codes + start);
  }
}

void encode_fp8(std::span<const float> values, float scale, uint8_t* codes) {
  for (const float value : values) *codes++ = to_e4m3(value / scale);
}

void encode_affine(std::span<const float> values, int bits, int group_size, uint8_t* codes, Bf16* scales,
                   Bf16* biases) {
  constexpr int kRefits = 2;
  const auto top_code = static_cast<float>((1 << bits) - 1);
  for (size_t start = 0; start < values.size(); start += group_size) {
    const std::span<const float> group = values.subspan(start, group_size);
    const auto [low, high] = std::ranges::minmax(group);
    AffineFit best(group, top_code, (high - low) / top_code, low);
    for (int attempt = 0; attempt < kRefits; ++attempt) {
      const AffineFit next = best.refit(group, top_code);
      if (!(next.error < best.error)) break;
      best = next;
    }
    *scales++ = to_bf16(best.scale);
    *biases++ = to_bf16(best.bias);
    for (size_t i = 0; i < group.size(); i += 8 / bits) {
      *codes++ = static_cast<uint8_t>(bits == 8 ? best.codes[i] : best.codes[i] + 16 * best.codes[i + 1]);
    }
  }
}

}  // namespace lockstep
