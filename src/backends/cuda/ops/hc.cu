// Hyper-connections for any shape and number of rows, in four launches: write-back and norm, down projection,
// bottleneck, and up projection with the mix.
#include "backends/cuda/ops/hc.cuh"

#include "backends/cuda/launch.cuh"
#include "backends/cuda/ops/ops.h"

namespace lockstep::cuda {
namespace {

struct HcWrite : Kernel {
  static constexpr int kThreads = 256;
  Residuals streams;

  [[nodiscard]] Footprint footprint() const { return {.writes = {streams.values}}; }

  __device__ void run(Turn turn) const {
    turn.wait();
    const auto row = static_cast<int>(blockIdx.x);
    const auto column = static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * 8;
    if (column >= streams.values.width) return;
    const int width = streams.pending.width;
    const float gate = streams.gated ? streams.gates[row * (streams.values.width / width) + column / width] : 1;
    Bf16* values = streams.values.row(row) + column;
    Octet::load(values).plus(gate, Octet::load(streams.pending.row(row) + column % width)).store(values);
  }
};

// Four threads, eight apart, finish four rows of one token's down projection; each adds the slices of every fourth
// stream.
struct HcBottleneck : Kernel {
  static constexpr int kThreads = 128;
  static constexpr int kRows = kThreads;  // of a block
  HcTask task;
  Partials partials;
  RowsView hidden;

  [[nodiscard]] Footprint footprint() const {
    return {.writes = {hidden, task.gates}, .releases_early = task.norm.releases_early};
  }

  __device__ void run(Turn turn) const {
    turn.release_early();
    const auto token = static_cast<int>(blockIdx.x);
    const int row = static_cast<int>(blockIdx.y * kRows) + warp_index() * 32 + thread_in_warp() % 8 * 4;
    const int streams = task.norm.streams;
    turn.wait();
    float4 total{};
#pragma unroll 1
    for (int first = 0; first < streams; first += 4) {
      const int stream = first + thread_in_warp() / 8;
      const float4 own = add_partials(partials, stream, token, row, stream < streams && row < task.down_rows());
#pragma unroll
      for (int other = 0; other < 32; other += 8) {
        const auto of_other = [&](float value) { return __shfl_down_sync(kWholeWarp, value, other); };
        total = plus(total, {of_other(own.x), of_other(own.y), of_other(own.z), of_other(own.w)});
      }
    }
    if (thread_in_warp() >= 8 || row >= task.down_rows()) return;
    const auto mean = [&](float sum, int i) {
      return scaled(sum, task.down.row_scale(0, row + i)) * task.inverse_streams;
    };
    const Bottleneck values({mean(total.x, 0), mean(total.y, 1), mean(total.z, 2), mean(total.w, 3)});
    if (row < task.rank) {
      *reinterpret_cast<uint2*>(hidden.row(token) + row) = values.hidden();
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (row - task.rank + i < streams) task.gates[token * streams + row - task.rank + i] = values.gate(i);
    }
  }
};

}  // namespace

void run(Context& context, const op::HcWrite& call) {
  const Residuals& streams = call.residuals;
  launch(context, HcWrite{{}, streams},
         dim3(streams.values.count, ceil_div(streams.values.width / 8, HcWrite::kThreads)));
}

void run(Context& context, const op::HcRead& call) {
  const auto& [connection, streams, out] = call;
  if (connection.rank % kRowAlignment != 0) {
    fail("the CUDA backend needs a hyper-connection rank that is a multiple of 8, found {}", connection.rank);
  }
  HcTask task{.norm = {.values = streams.values,
                       .pending = streams.pending,
                       .gates = streams.gated ? streams.gates : nullptr,
                       .weight = connection.norm.weight.data<float>(),
                       .epsilon = connection.norm.epsilon,
                       .streams = connection.streams,
                       .width = out.width,
                       .written = streams.values,
                       .normed = context.scratch_rows(out.count, streams.values.width)},
              .down = packed_of(*connection.down),
              .rank = connection.rank,
              .gates = connection.down->outputs() > connection.rank ? streams.gates : nullptr,
              .inverse_streams = 1.0F / static_cast<float>(connection.streams)};
  const Packed& up = packed_of(*connection.up);
  if (read_few_rows(context, task, up, out)) return;

  const RowsView hidden = context.scratch_rows(out.count, connection.rank);
  // Short kernels give the products after them too little time to fetch their weights.
  task.norm.releases_early = out.count <= 128;
  launch_norm(context, task.norm);
  const Partials partials = multiply_wide_by_bank(context, task.down, task.norm.normed);
  launch(context, HcBottleneck{{}, task, partials, hidden},
         dim3(out.count, ceil_div(task.down_rows(), HcBottleneck::kRows)));
  multiply_wide_and_mix(context, {up, hidden, Output::of(out, Output::Kind::kMix)}, task.norm.normed,
                        connection.streams);
}

}  // namespace lockstep::cuda
