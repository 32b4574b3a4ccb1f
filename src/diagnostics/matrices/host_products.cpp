// The references' products with a HostMatrix, and how far a backend's may be from them.
#include <functional>
#include <numeric>

#include "diagnostics/matrices/host_matrix.h"
#include "diagnostics/matrices/random_blocks.h"

namespace lockstep::contract {

Approx HostMatrix::times(int index, std::span<const Approx> in) const {
  const std::vector<float> weights = row(index);
  ProductSum sum;
  for (size_t at = 0; at < weights.size(); ++at) sum.add({weights[at]}, in[at]);
  Approx total = sum.total() * shape_.global_scale;
  if (is_trellis()) {
    // Turned inputs may be rounded to F16. Each of those errors reaches every weight of its run.
    const auto squares = [](const auto& all, auto value) {
      return std::transform_reduce(all.begin(), all.end(), 0.0, std::plus(),
                                   [&](auto one) { return std::pow(std::invoke(value, one), 2); });
    };
    total.variance += 0x1p-22 / 3 * squares(weights, std::identity()) * squares(in, &Approx::value) / shape_.columns;
  }
  if (shape_.format != WeightFormat::kAffine && !has_blocks()) return total;
  // Codes and biases are summed apart, and each of those sums rounds at the size of the biases' terms.
  const std::vector<float> biases = has_blocks() ? block_offsets(source(), index) : row_biases(index);
  ProductSum of_biases;
  for (size_t at = 0; at < weights.size(); ++at)
    of_biases.add({biases[has_blocks() ? at : at / shape_.group]}, {in[at].value});
  total.variance += 2 * of_biases.total().variance;
  return total;
}

Approxes HostMatrix::times(std::span<const Approx> in) const {
  Approxes products(outputs());
  for (int index = 0; index < outputs(); ++index) products[index] = times(index, in);
  return products;
}

Approxes gated_mlp(const HostMatrix& gate, const HostMatrix& up, const HostMatrix& down, std::span<const Approx> in) {
  Approxes hidden(gate.outputs());
  for (int at = 0; at < gate.outputs(); ++at) {
    hidden[at] = rounded(silu_of(rounded(gate.times(at, in))) * rounded(up.times(at, in)));
  }
  return down.times(hidden);
}

}  // namespace lockstep::contract
