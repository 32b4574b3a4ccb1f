#include "backends/cpu/ops/ops.h"
#include "backends/cpu/simd/vectors.h"

namespace lockstep {

void cpu_run(Context& work, const op::Normalize& call) {
  const auto& [norm, residual, pending, out] = call;
  const int width = out.width;
  const Grid<float> scratch = work.take_per_thread<float>(width);
  if (work.reserving) return;
  work.pool.run(out.count, int64_t{3} * width, [&](int row, int thread) {
    float* values = scratch[thread];
    widen(residual.row(row), width, values);
    if (!pending.empty()) {
      const Bf16* added = pending.row(row);
      for (int at = 0; at < width; ++at) values[at] += to_float(added[at]);
      narrow(values, width, residual.row(row));
      widen(residual.row(row), width, values);
    }
    normalize(values, width, norm.weight.data<float>(), norm.epsilon);
    narrow(values, width, out.row(row));
  });
}

}  // namespace lockstep
