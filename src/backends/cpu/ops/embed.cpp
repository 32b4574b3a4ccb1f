#include <algorithm>

#include "backends/cpu/ops/ops.h"
#include "backends/cpu/weights/matrix.h"

namespace lockstep {

void cpu_run(Context& work, const op::Embed& call) {
  const auto& [table, batch, field, out, pictures] = call;
  if (work.reserving) return;
  const int width = table.inputs();
  work.pool.run(out.count, int64_t{10} * width, [&](int index, int /*thread*/) {
    const RowInfo& row = batch.rows[index];
    const Token token = field == TokenField::kToken ? row.token : row.next_token;
    Bf16* first = out.row(index);
    if (!pictures.empty() && row.picture_row != kNone) {
      std::copy_n(pictures.row(row.picture_row), width, first);
    } else {
      CpuMatrix::of(table).read_row(row.segment == kNone ? 0 : token, first);
    }
    for (int at = width; at < out.width; at += width) std::copy_n(first, width, first + at);
  });
}

}  // namespace lockstep
