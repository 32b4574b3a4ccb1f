#include "backends/cpu/ops/ops.h"

namespace lockstep {

void cpu_run(Context& work, const op::Gather& call) {
  const auto& [in, rows, step, out] = call;
  if (work.reserving) return;
  work.pool.run(out.count, out.width / 4, [&](int row, int /*thread*/) {
    memmove(out.row(row), in.row(rows[int64_t{row} * step]), out.width * sizeof(Bf16));
  });
}

}  // namespace lockstep
