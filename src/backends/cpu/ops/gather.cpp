#include "backends/cpu/ops/ops.h"

namespace lockstep {

void cpu_gather(Context& work, RowsView in, const int32_t* rows, int step, RowsView out) {
  if (work.reserving) return;
  work.pool.run(out.count, out.width / 4, [&](int row, int /*thread*/) {
    memmove(out.row(row), in.row(rows[int64_t{row} * step]), out.width * sizeof(Bf16));
  });
}

}  // namespace lockstep
