#include "backends/cpu/linear.h"
#include "backends/cpu/ops.h"

namespace lockstep {

void cpu_mlp(Workspace& work, const Mlp& mlp, Rows in, Rows out) {
  const Grid<float> inputs = work.take<float>(in.count, in.width);
  const Grid<float> hidden = work.take<float>(in.count, mlp.gate_up->rows());
  if (work.reserving) return;
  widen_rows(work.pool, in, inputs);
  multiply(work.pool, {.matrix = *mlp.gate_up, .in = inputs, .sums = hidden}, in.count);
  activate_gated(work.pool, hidden, in.count);
  multiply(work.pool, {.matrix = *mlp.down, .in = hidden, .rounded = out}, in.count);
}

}  // namespace lockstep
