#include "backends/cpu/simd/vectors.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/simd/simd.h"

namespace lockstep {

void widen(const Bf16* in, int count, float* out) { simd().widen(in, count, out); }

void narrow(const float* in, int count, Bf16* out) { simd().narrow(in, count, out); }

void scale_all(float* values, int count, float factor) {
  for (int at = 0; at < count; ++at) values[at] *= factor;
}

void silu_all(float* values, int count) {
  constexpr int kPiece = 256;
  float gates[kPiece];
  for (; count > 0; count -= kPiece, values += kPiece) {
    const int piece = std::min(count, kPiece);
    std::copy_n(values, piece, gates);
    simd().sigmoid(gates, piece);
    for (int at = 0; at < piece; ++at) values[at] *= gates[at];
  }
}

float sigmoid(float x) {
  simd().sigmoid(&x, 1);
  return x;
}

void normalize(float* values, int count, const float* weight, float epsilon) {
  const float factor = 1 / std::sqrt(simd().dot(values, values, count) / static_cast<float>(count) + epsilon);
  for (int at = 0; at < count; ++at) values[at] = values[at] * factor * weight[at];
}

}  // namespace lockstep
