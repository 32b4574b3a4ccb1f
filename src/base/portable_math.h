// exp and log in float64 from IEEE operations alone, so that every host and every GPU gives the same bits.
// Both are within one unit in the last place; exp(0) and log(1) are exact.
#pragma once

#include <cmath>

#include "base/numbers.h"

namespace lockstep {

inline constexpr double kLn2High = 0x1.62e42fefp-1;  // short enough that its product with an exponent is exact
inline constexpr double kLn2Low = 0x1.473de6af278edp-34;
inline constexpr double kLog2E = 0x1.71547652b82fep+0;

LOCKSTEP_HOST_DEVICE inline double double_from_bits(uint64_t bits) {
  double value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// For x <= 0.
LOCKSTEP_HOST_DEVICE inline double portable_exp(double x) {
  if (x < -746) return 0;
  const int twos = static_cast<int>(fma(x, kLog2E, -0.5));
  const double high = fma(-twos, kLn2High, x);
  const double low = -twos * kLn2Low;
  const double r = high + low;
  double series = 1.0 / 87178291200;  // Taylor's, from r^14 down to r^2
  series = fma(series, r, 1.0 / 6227020800);
  series = fma(series, r, 1.0 / 479001600);
  series = fma(series, r, 1.0 / 39916800);
  series = fma(series, r, 1.0 / 3628800);
  series = fma(series, r, 1.0 / 362880);
  series = fma(series, r, 1.0 / 40320);
  series = fma(series, r, 1.0 / 5040);
  series = fma(series, r, 1.0 / 720);
  series = fma(series, r, 1.0 / 120);
  series = fma(series, r, 1.0 / 24);
  series = fma(series, r, 1.0 / 6);
  series = fma(series, r, 0.5);
  const double head = 1 + high;
  const double tail = fma(r * r, series, (1 - head) + high + low);
  // Two factors, so that a subnormal result is rounded and not lost.
  return (head + tail) * double_from_bits(static_cast<uint64_t>(twos + 1023 + 100) << 52) * 0x1p-100;
}

// For finite x >= 0.
LOCKSTEP_HOST_DEVICE inline double portable_log(double x) {
  if (x == 0) return -HUGE_VAL;
  const bool subnormal = x < 0x1p-1022;
  if (subnormal) x *= 0x1p100;
  uint64_t bits = 0;
  memcpy(&bits, &x, sizeof bits);
  int twos = static_cast<int>(bits >> 52) - (subnormal ? 1123 : 1023);
  double m = double_from_bits((bits & ((uint64_t{1} << 52) - 1)) | (uint64_t{1023} << 52));
  if (m > 1.4142135623730951) {
    m *= 0.5;
    ++twos;
  }
  // log m = 2 atanh s, where s = (m - 1) / (m + 1) is carried as a rounded part and its error.
  const double f = m - 1;
  const double inverse = 1 / (m + 1);
  const double s = f * inverse;
  const double s_error = fma(-s, f, fma(-2.0, s, f)) * inverse;
  const double z = s * s;
  double series = 2.0 / 23;
  series = fma(series, z, 2.0 / 21);
  series = fma(series, z, 2.0 / 19);
  series = fma(series, z, 2.0 / 17);
  series = fma(series, z, 2.0 / 15);
  series = fma(series, z, 2.0 / 13);
  series = fma(series, z, 2.0 / 11);
  series = fma(series, z, 2.0 / 9);
  series = fma(series, z, 2.0 / 7);
  series = fma(series, z, 2.0 / 5);
  series = fma(series, z, 2.0 / 3);
  const double whole = twos * kLn2High;
  const double head = fma(2.0, s, whole);
  const double tail = fma(2.0, s, whole - head) + fma(twos, kLn2Low, fma(s * z, series, 2 * s_error));
  return head + tail;
}

}  // namespace lockstep
