#include <algorithm>

#include "backends/cpu/ops/linear.h"
#include "backends/cpu/ops/ops.h"

namespace lockstep {

void cpu_run(Context& work, const op::ApplyMlp& call) {
  const auto& [mlp, in, out] = call;
  InputChunk* room = take_input_room(work, in.count, std::max(in.width, mlp.down->inputs()));
  const RowsView hidden = work.take_rows(in.count, mlp.down->inputs());
  if (work.reserving) return;
  multiply(work.pool, room, {.matrix = *mlp.gate_up, .in = in, .rounded = hidden, .gated = true});
  multiply(work.pool, room, {.matrix = *mlp.down, .in = hidden, .rounded = out});
}

}  // namespace lockstep
