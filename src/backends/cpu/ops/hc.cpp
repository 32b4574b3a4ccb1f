#include <algorithm>

#include "backends/cpu/ops/linear.h"
#include "backends/cpu/ops/ops.h"
#include "backends/cpu/simd/simd.h"
#include "backends/cpu/simd/vectors.h"

namespace lockstep {
namespace {

void write_pending(const Residuals& streams, int row) {
  const int width = streams.pending.width;
  const int count = streams.values.width / width;
  for (int stream = 0; stream < count; ++stream) {
    const float gate = streams.gated ? streams.gates[row * count + stream] : 1;
    simd().add_scaled(streams.pending.row(row), gate, width, streams.values.row(row) + stream * width);
  }
}

// Overwrites `mix`, which holds the up projection's sums.
void mix_streams(const Bf16* normed, float* mix, int count, int width, Bf16* out) {
  simd().sigmoid(mix, count * width);
  for (int at = 0; at < count * width; ++at) mix[at] = round_to_bf16(mix[at] * to_float(normed[at]));
  for (int stream = 1; stream < count; ++stream) {
    for (int at = 0; at < width; ++at) mix[at] += mix[stream * width + at];
  }
  for (int at = 0; at < width; ++at) mix[at] /= static_cast<float>(count);
  narrow(mix, width, out);
}

}  // namespace

void cpu_run(Context& work, const op::HcWrite& call) {
  const Residuals& streams = call.residuals;
  if (work.reserving) return;
  work.pool.run(streams.values.count, streams.values.width,
                [&](int row, int /*thread*/) { write_pending(streams, row); });
}

void cpu_run(Context& work, const op::HcRead& call) {
  const auto& [connection, streams, out] = call;
  const int count = connection.streams;
  const int width = out.width;
  InputChunk* room = take_input_room(work, out.count, std::max(count * width, connection.rank));
  const RowsView normed = work.take_rows(out.count, count * width);
  const RowsView activated = work.take_rows(out.count, connection.rank);
  const Grid<float> mix = work.take<float>(out.count, count * width);
  const Grid<float> lowered = work.take<float>(out.count, connection.down->outputs());
  if (work.reserving) return;

  work.pool.run(out.count, int64_t{3} * normed.width, [&](int row, int /*thread*/) {
    if (!streams.pending.empty()) write_pending(streams, row);
    float* values = mix[row];
    widen(streams.values.row(row), normed.width, values);
    for (int at = 0; at < normed.width; at += width) {
      normalize(values + at, width, connection.norm.weight.data<float>() + at, connection.norm.epsilon);
    }
    narrow(values, normed.width, normed.row(row));
  });
  multiply(work.pool, room, {.matrix = *connection.down, .in = normed, .sums = lowered});
  work.pool.run(out.count, int64_t{5} * lowered.width, [&](int row, int /*thread*/) {
    float* sums = lowered[row];
    scale_all(sums, lowered.width, 1 / static_cast<float>(count));
    silu_all(sums, connection.rank);
    narrow(sums, connection.rank, activated.row(row));
    for (int stream = 0; stream < lowered.width - connection.rank; ++stream) {
      streams.gates[row * count + stream] = 2 * sigmoid(sums[connection.rank + stream]);
    }
  });
  multiply(work.pool, room, {.matrix = *connection.up, .in = activated, .sums = mix});
  work.pool.run(out.count, int64_t{4} * mix.width,
                [&](int row, int /*thread*/) { mix_streams(normed.row(row), mix[row], count, width, out.row(row)); });
}

}  // namespace lockstep
