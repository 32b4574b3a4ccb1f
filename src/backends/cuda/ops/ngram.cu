// The n-gram embedding in two launches, each with a block for one stream of one row. The first makes each row's gate
// and its input to the convolution, and copies out each segment's earlier inputs; so the second can convolve, and write
// slots and logs, without reading what another block writes. A slot holds the last 3 * dilation inputs, oldest first.
// Sums are over each thread's columns in rising order, then a tree over the warp, then the warps in order.
#include <cmath>

#include "backends/cuda/launch.cuh"
#include "backends/cuda/ops/ops.h"
#include "backends/cuda/primitives/float4.cuh"

namespace lockstep::cuda {
namespace ngram_op {
namespace {

constexpr int kBlockThreads = 320;
constexpr int kBlockColumns = 4 * kBlockThreads;

struct Arguments {
  Batch batch;
  RowsView projected;
  RowsView streams;
  LayerBytes offset;
  int stream_count;
  int width;
  int dilation;
  int history;       // rows
  float* gates;      // [rows][streams]
  RowsView inputs;   // of the batch's rows
  RowsView earlier;  // [segments][history]: the inputs just before each segment's first row

  // Each of these points at this block's stream.
  [[nodiscard]] __device__ int stream_start() const { return static_cast<int>(blockIdx.y) * width; }
  [[nodiscard]] __device__ const Bf16* value(int row) const { return projected.row(row) + stream_count * width; }
  [[nodiscard]] __device__ float* gate(int row) const { return gates + row * stream_count + blockIdx.y; }
  [[nodiscard]] __device__ Bf16* slot_row(int slot, int index) const {
    return reinterpret_cast<Bf16*>(batch.memory.slots + slot * batch.memory.slot_bytes + offset.slot) +
           index * streams.width + stream_start();
  }
  [[nodiscard]] __device__ Bf16* log_row(int row) const {
    return reinterpret_cast<Bf16*>(batch.memory.log + row * batch.memory.log_row_bytes + offset.log_row) +
           stream_start();
  }
  // `index` counts from the segment's first row, and may go back by `history`.
  [[nodiscard]] __device__ Bf16* input(int segment, int first_row, int index) const {
    return (index < 0 ? earlier.row((segment + 1) * history + index) : inputs.row(first_row + index)) + stream_start();
  }

  // A null source stands for zeros.
  __device__ void copy_stream(Bf16* to, const Bf16* from) const {
    for (int i = thread_index(); i < width / 8; i += kBlockThreads) {
      reinterpret_cast<uint4*>(to)[i] = from == nullptr ? uint4{} : reinterpret_cast<const uint4*>(from)[i];
    }
  }
};

template <typename T>
__device__ void prefetch_weights(const T* weights, int count) {
  constexpr int kLine = 128 / sizeof(T);
  for (int i = thread_index() * kLine; i < count; i += kBlockThreads * kLine) prefetch_to_l2(weights + i);
}

// Grid: the rows and then `history` blocks for each segment; streams.
struct Gate : Kernel {
  static constexpr int kThreads = kBlockThreads;
  Arguments args;
  const float* key_weight;
  const float* query_weight;
  const float* input_weight;
  float key_epsilon;
  float query_epsilon;
  float input_epsilon;

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {args.batch.rows, args.batch.segments}, .writes = {args.gates, args.inputs, args.earlier}};
  }

  __device__ void run(Turn turn) const {
    const int row = static_cast<int>(blockIdx.x);
    if (row >= args.batch.row_count) return copy_earlier(turn, row - args.batch.row_count);
    if (args.batch.rows[row].segment == kNone) return turn.skip();
    const int start = args.stream_start();
    if (row == 0) {
      prefetch_weights(key_weight + start, args.width);
      prefetch_weights(query_weight + start, args.width);
      prefetch_weights(input_weight + start, args.width);
    }
    turn.wait();
    float4 sums{};  // key . key, query . query, value . value, and the weighted key . query
#pragma unroll 2
    for (int column = 4 * thread_index(); column < args.width; column += kBlockColumns) {
      const float4 key = load_four(args.projected.row(row) + start + column);
      const float4 query = load_four(args.streams.row(row) + start + column);
      const float4 value = load_four(args.value(row) + column);
      const float match = dot_of(times(key, weight(key_weight, column)), times(query, weight(query_weight, column)));
      sums = plus(sums, {dot_of(key, key), dot_of(query, query), dot_of(value, value), match});
    }
    const auto width = static_cast<float>(args.width);
    const float4 means = scaled(block_sum(sums), 1 / width);
    const float score = means.w * rsqrtf(means.x + key_epsilon) * rsqrtf(means.y + query_epsilon) * sqrtf(width);
    const float root = sqrtf(fmaxf(fabsf(score), 1e-6F));
    const float gate = sigmoid(score > 0 ? root : score < 0 ? -root : score);
    if (threadIdx.x == 0) *args.gate(row) = gate;
    const float scale = gate * rsqrtf(fmaf(gate * gate, means.z, input_epsilon));
#pragma unroll 2
    for (int column = 4 * thread_index(); column < args.width; column += kBlockColumns) {
      *reinterpret_cast<uint2*>(args.inputs.row(row) + start + column) =
          narrowed(times(scaled(load_four(args.value(row) + column), scale), weight(input_weight, column)));
    }
  }

  [[nodiscard]] __device__ float4 weight(const float* vector, int column) const {
    return *reinterpret_cast<const float4*>(vector + args.stream_start() + column);
  }

  __device__ static float4 block_sum(float4 own) {
    __shared__ float4 warps[kThreads / 32];
    own = {warp_sum(own.x), warp_sum(own.y), warp_sum(own.z), warp_sum(own.w)};
    if (thread_in_warp() == 0) warps[warp_index()] = own;
    __syncthreads();
    float4 total{};
    for (const float4& part : warps) total = plus(total, part);
    return total;
  }

  __device__ void copy_earlier(Turn turn, int task) const {
    const Segment segment = args.batch.segments[task / args.history];
    const int index = task % args.history - args.history;
    const int pending_index = index + segment.pending_rows;
    if (segment.rows + segment.pending_rows == 0) return turn.skip();
    turn.wait();
    const Bf16* from = nullptr;
    if (pending_index >= 0) {
      from = args.log_row(segment.pending_log_row + pending_index);
    } else if (segment.position != segment.pending_rows) {
      from = args.slot_row(segment.slot, args.history + pending_index);
    }
    args.copy_stream(args.input(task / args.history, 0, index), from);
  }
};

// The same grid. The blocks of a segment write its slot.
struct Convolve : Kernel {
  static constexpr int kThreads = kBlockThreads;
  Arguments args;
  const float4* taps;

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {args.batch.rows, args.batch.segments}, .writes = {args.streams, {args.batch, args.offset}}};
  }

  __device__ void run(Turn turn) const {
    const int row = static_cast<int>(blockIdx.x);
    if (row >= args.batch.row_count) return commit(turn, row - args.batch.row_count);
    const RowInfo entry = args.batch.rows[row];
    if (entry.segment == kNone) return turn.skip();
    const Segment segment = args.batch.segments[entry.segment];
    const int index = row - segment.first_row;
    const auto input = [&](int back) { return args.input(entry.segment, segment.first_row, index - back); };
    if (row == 0) prefetch_weights(taps + args.stream_start(), args.width);
    turn.wait();

    const float gate = *args.gate(row);
#pragma unroll 2
    for (int column = 4 * thread_index(); column < args.width; column += kBlockColumns) {
      float4 rows[kConvolutionTaps];
#pragma unroll
      for (int i = 0; i < kConvolutionTaps; ++i) rows[i] = load_four(input(args.history - i * args.dilation) + column);
      const float4 added =
          plus(scaled(load_four(args.value(row) + column), gate), convolved(taps + args.stream_start() + column, rows));
      Bf16* stream = args.streams.row(row) + args.stream_start() + column;
      *reinterpret_cast<uint2*>(stream) = narrowed(plus(load_four(stream), added));
    }
    if (index >= segment.committed_rows) {
      args.copy_stream(args.log_row(segment.log_row + index - segment.committed_rows), input(0));
    }
    if (entry.snapshot_slot == kNone) return;
    for (int i = 0; i < args.history; ++i) {
      args.copy_stream(args.slot_row(entry.snapshot_slot, i), input(args.history - 1 - i));
    }
  }

  __device__ void commit(Turn turn, int task) const {
    const Segment segment = args.batch.segments[task / args.history];
    const int committed = min(segment.committed_rows, segment.rows);
    if (committed + segment.pending_rows == 0) return turn.skip();
    turn.wait();
    args.copy_stream(
        args.slot_row(segment.slot, task % args.history),
        args.input(task / args.history, segment.first_row, committed - args.history + task % args.history));
  }
};

int history_rows(const Ngram& layer) { return (kConvolutionTaps - 1) * layer.dilation; }

}  // namespace
}  // namespace ngram_op

LayerBytes layer_bytes(const Ngram& layer) {
  if (layer.dilation <= 0) fail("ngram_size: expected a positive dilation, found {}", layer.dilation);
  const size_t row_bytes = sizeof(Bf16) * layer.streams * layer.width;
  return {.slot = round_up<size_t>(row_bytes * ngram_op::history_rows(layer), 256),
          .log_row = round_up<size_t>(row_bytes, 256)};
}

void run(Context& context, const op::AddNgram& call) {
  const auto& [layer, batch, projected, streams] = call;
  const int history = ngram_op::history_rows(layer);
  const ngram_op::Arguments args{.batch = batch,
                                 .projected = projected,
                                 .streams = streams,
                                 .offset = layer.offset,
                                 .stream_count = layer.streams,
                                 .width = layer.width,
                                 .dilation = layer.dilation,
                                 .history = history,
                                 .gates = context.scratch<float>(static_cast<size_t>(batch.row_count) * layer.streams),
                                 .inputs = context.scratch_rows(batch.row_count, streams.width),
                                 .earlier = context.scratch_rows(batch.segment_count * history, streams.width)};
  const dim3 grid(batch.row_count + batch.segment_count * history, layer.streams);
  launch(context,
         ngram_op::Gate{{},
                        args,
                        layer.key_norm.weight.data<float>(),
                        layer.query_norm.weight.data<float>(),
                        layer.convolution_norm.weight.data<float>(),
                        layer.key_norm.epsilon,
                        layer.query_norm.epsilon,
                        layer.convolution_norm.epsilon},
         grid);
  launch(context, ngram_op::Convolve{{}, args, layer.convolution.data<float4>()}, grid);
}

}  // namespace lockstep::cuda
