#include "diagnostics/contract/approx.h"

namespace lockstep::contract {

Approx exp_of(Approx x) {
  return through(x, [](double v) { return std::exp(v); });
}

Approx sigmoid_of(Approx x) {
  return through(x, [](double v) { return 1 / (1 + std::exp(-v)); });
}

Approx silu_of(Approx x) {
  return through(x, [](double v) { return v / (1 + std::exp(-v)); });
}

Approx inverse_of(Approx x) {
  return through(x, [](double v) { return 1 / v; });
}

Approx inverse_root_of(Approx x) {
  return through(x, [](double v) { return 1 / std::sqrt(v); });
}

Approx dot_of(std::span<const Approx> left, std::span<const Approx> right) {
  ProductSum sum;
  for (size_t at = 0; at < left.size(); ++at) sum.add(left[at], right[at]);
  return sum.total();
}

Approxes exactly(std::span<const float> values) {
  Approxes result(values.size());
  for (size_t at = 0; at < values.size(); ++at) result[at].value = values[at];
  return result;
}

Approxes normed(std::span<const Approx> values, std::span<const float> weight, int width) {
  Approxes result(values.size());
  for (size_t first = 0; first < values.size(); first += width) {
    const std::span<const Approx> run = values.subspan(first, width);
    const Approx factor = inverse_root_of(dot_of(run, run) * (1.0 / width) + Approx{kNormEpsilon});
    for (size_t at = first; at < first + width; ++at) result[at] = values[at] * factor * weight[at];
  }
  return result;
}

}  // namespace lockstep::contract
