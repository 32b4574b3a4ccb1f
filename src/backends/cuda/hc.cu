// Hyper-connections. Few rows take two launches: write-back, norm and down projection; then up projection and mix.
// Many rows take four. The down projection adds each stream's slices, and then the streams, in order.
#include "backends/cuda/narrow.cuh"
#include "backends/cuda/norm.cuh"
#include "backends/cuda/ops.h"

namespace lockstep::cuda {
namespace {

struct HcWrite : Kernel {
  static constexpr int kThreads = 256;
  Streams streams;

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

// From the down projection's sums to the up projection's input and the gates.
struct Bottleneck {
  Packed down;
  Partials partials;
  int rank;
  float* gates;  // null in a final mixer

  // Four rows of the down projection, divided by the number of streams.
  __device__ float4 rows_at(int token, int row) const {
    float4 total = add_partials(partials, 0, token, row);
#pragma unroll 3
    for (int stream = 1; stream < down.banks; ++stream) {
      const float4 next = add_partials(partials, stream, token, row);
      total = {total.x + next.x, total.y + next.y, total.z + next.z, total.w + next.w};
    }
    const auto mean = [&](float sum, int i) {
      return scaled(sum, down.row_scale(0, row + i)) * (1.0F / static_cast<float>(down.banks));
    };
    return {mean(total.x, 0), mean(total.y, 1), mean(total.z, 2), mean(total.w, 3)};
  }

  __device__ uint2 hidden_at(int token, int row) const {
    const float4 sums = rows_at(token, row);
    return {pack_bf16(silu(sums.x), silu(sums.y)), pack_bf16(silu(sums.z), silu(sums.w))};
  }

  __device__ void write_gates(int token, int first_stream) const {
    if (gates == nullptr || first_stream >= down.banks) return;
    const float4 sums = rows_at(token, rank + first_stream);
    const float each[4] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first_stream + i < down.banks) gates[token * down.banks + first_stream + i] = 2 * sigmoid(each[i]);
    }
  }
};

// A block takes one stream of a few rows and a run of tiles. Other blocks still read the old streams, so the new ones
// go to scratch, and HcUp moves them.
struct HcDown : NarrowKernel {
  static constexpr int kThreads = kNormThreads;
  NormTask norm;
  Packed weights;
  NarrowPlan plan;
  Output out;

  __device__ void run(Turn turn) const {
    const auto part = static_cast<int>(blockIdx.x / plan.token_groups);
    const auto stream = static_cast<int>(blockIdx.y);
    const auto first = static_cast<int>(blockIdx.x % plan.token_groups * plan.tokens);
    const int count = min(plan.tokens, norm.values.count - first);
    const Octet norm_weights = first_norm_weights(norm, stream);
    NarrowProduct narrow(weights, plan, stream, part, plan.tile_blocks);
    if (const int column = weights.columns + thread_index() % 8 * 8;
        thread_index() / 8 < count && column < weights.units * kUnitColumns) {
      *reinterpret_cast<uint4*>(staged_input(plan, thread_index() / 8) + 2 * column) = {};
    }
    turn.wait();
    normalize<4>(norm,
                 {stream, first, count, part == 0, staged_input(plan, 0), plan.input_stride, dynamic_shared<float>()},
                 norm_weights);
    __syncthreads();
    narrow.run<false>(RowSink::consecutive(out, stream * norm.values.count + first, count));
  }
};

struct MixSink {
  Rows normed;
  Rows out;
  int streams;
  int first;
  int count;
  Bf16 inputs[2][2];

  __device__ int stream() const { return thread_in_warp() / 4 & (padded_streams(streams) - 1); }
  __device__ int column(int tile, int half) const {
    return (tile * kTileRows + 8 * half + thread_in_warp() / 4) >> (__ffs(padded_streams(streams)) - 1);
  }
  __device__ static int token(int i) { return thread_in_warp() % 4 * 2 + i; }

  __device__ void begin(int tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool live = stream() < streams && token(i % 2) < count && column(tile, i / 2) < out.width;
      inputs[i / 2][i % 2] =
          live ? normed.row(first + token(i % 2))[stream() * out.width + column(tile, i / 2)] : Bf16{};
    }
  }

  __device__ void end(int tile, const TileSums& sums) const {
    uint32_t terms[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      terms[half] = pack_bf16(mix_term(sums.at[half][0], to_float(inputs[half][0])),
                              mix_term(sums.at[half][1], to_float(inputs[half][1])));
    }
    float mixed[2][2] = {};
#pragma unroll 4
    for (int other = 0; other < streams; ++other) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t pair = __shfl_down_sync(kWholeWarp, terms[half], 4 * other);
        mixed[half][0] += low_float(pair);
        mixed[half][1] += high_float(pair);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (stream() != 0 || token(i % 2) >= count || column(tile, i / 2) >= out.width) continue;
      out.row(first + token(i % 2))[column(tile, i / 2)] =
          to_bf16(mixed[i / 2][i % 2] * (1.0F / static_cast<float>(streams)));
    }
  }
};

struct HcUp : NarrowKernel {
  static constexpr int kThreads = 320;
  Bottleneck bottleneck;
  Packed weights;
  NarrowPlan plan;
  Rows normed;
  Rows written;  // empty if nothing was pending
  Rows values;
  Rows out;

  __device__ void run(Turn turn) const {
    const auto part = static_cast<int>(blockIdx.x / plan.token_groups);
    const auto first = static_cast<int>(blockIdx.x % plan.token_groups * plan.tokens);
    const int count = min(plan.tokens, out.count - first);
    const int quads = weights.units * kUnitColumns / 4;
    NarrowProduct narrow(weights, plan, 0, part, plan.tile_blocks);
    turn.wait();
    for (int i = thread_index(); i < count * quads; i += kThreads) {
      const int row = i % quads * 4;
      *reinterpret_cast<uint2*>(staged_input(plan, i / quads) + 2 * row) =
          row < bottleneck.rank ? bottleneck.hidden_at(first + i / quads, row) : uint2{};
    }
    __syncthreads();
    narrow.run(MixSink{normed, out, bottleneck.down.banks, first, count});

    // The last warps have no tile, as a rule.
    const int backwards = kThreads - 1 - thread_index();
    if (const int i = backwards - 64; part == 0 && i >= 0 && i < 2 * count)
      bottleneck.write_gates(first + i / 2, i % 2 * 4);
    if (written.empty()) return;
    const int octets = values.width / 8;
    const int end = count * octets * (part + 1) / plan.tile_blocks;
    for (int i = count * octets * part / plan.tile_blocks + backwards; i < end; i += kThreads) {
      reinterpret_cast<uint4*>(values.row(first + i / octets))[i % octets] =
          reinterpret_cast<const uint4*>(written.row(first + i / octets))[i % octets];
    }
  }
};

struct HcBottleneck : Kernel {
  static constexpr int kThreads = 96;
  Bottleneck bottleneck;
  Rows hidden;

  __device__ void run(Turn turn) const {
    turn.wait();
    const auto token = static_cast<int>(blockIdx.x);
    for (int row = thread_index() * 4; row < bottleneck.rank + bottleneck.down.banks; row += kThreads * 4) {
      if (row < bottleneck.rank) {
        *reinterpret_cast<uint2*>(hidden.row(token) + row) = bottleneck.hidden_at(token, row);
      } else {
        bottleneck.write_gates(token, row - bottleneck.rank);
      }
    }
  }
};

}  // namespace

void hc_write(Context& context, const Streams& streams) {
  launch(context, HcWrite{{}, streams},
         dim3(streams.values.count, ceil_div(streams.values.width / 8, HcWrite::kThreads)));
}

void hc_read(Context& context, const HyperConnection& connection, const Streams& streams, Rows out) {
  if (connection.rank % kRowAlignment != 0) {
    fail("the CUDA backend needs a hyper-connection rank that is a multiple of 8, found {}", connection.rank);
  }
  const Packed& down = packed_of(*connection.down);
  const Packed& up = packed_of(*connection.up);
  const int rows = out.count;
  NormTask norm{streams.values,
                streams.pending,
                streams.gated ? streams.gates : nullptr,
                connection.norm.weight.data<float>(),
                connection.norm.epsilon,
                connection.streams,
                out.width,
                streams.values,
                context.scratch_rows(rows, streams.values.width)};
  Bottleneck bottleneck{down, {}, connection.rank, connection.down->rows() > connection.rank ? streams.gates : nullptr};

  const int sums_bytes = kNarrowTokens * norm.groups() * static_cast<int>(sizeof(float));
  const int down_blocks = std::max(1, context.multiprocessors() / connection.streams) * (rows > kNarrowTokens ? 2 : 1);
  const NarrowPlan down_plan = plan_narrow(context, down, {rows, down_blocks, sums_bytes, HcDown::kThreads / 32});
  const NarrowPlan up_plan = plan_narrow(context, up, {rows, context.multiprocessors(), 0, HcUp::kThreads / 32});
  if (narrow_pays(down_plan, down) && up_plan.tokens > 0) {
    const int stride = down.tiles * kTileRows;
    auto* sums = context.scratch<float>(static_cast<size_t>(connection.streams) * rows * stride);
    norm.written = streams.pending.empty() ? Rows{} : context.scratch_rows(rows, streams.values.width);
    bottleneck.partials = {sums, 1, rows, stride};
    launch(context, HcDown{{}, norm, down, down_plan, {Output::Kind::kPartial, sums, stride, stride}},
           dim3(down_plan.blocks(), connection.streams), down_plan.shared_bytes);
    launch(context, HcUp{{}, bottleneck, up, up_plan, norm.normed, norm.written, streams.values, out}, up_plan.blocks(),
           up_plan.shared_bytes);
    return;
  }
  const Rows hidden = context.scratch_rows(rows, connection.rank);
  launch_norm(context, norm);
  bottleneck.partials = multiply_wide_by_bank(context, down, norm.normed);
  launch(context, HcBottleneck{{}, bottleneck, hidden}, rows);
  multiply_wide_and_mix(context, {up, hidden, Output::of(out, Output::Kind::kMix)}, norm.normed, connection.streams);
}

}  // namespace lockstep::cuda
