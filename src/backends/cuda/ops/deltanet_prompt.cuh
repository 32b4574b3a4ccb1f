// DeltaNet over prompt chunks. Only the recurrence is serial, so the convolution and the gates come before it and the
// output's norm after it, each in a launch bound by memory. The recurrence is bound by the issue rate of one warp:
// four multiply-adds for each value of the state. A warp has a scheduler to itself, and a head spans two blocks.
#pragma once

#include "backends/cuda/ops/deltanet_step.cuh"
#include "backends/cuda/primitives/row_tiles.cuh"

namespace lockstep::cuda::delta_net {

struct Prepared {
  float* keys;    // [rows][key heads][query, key][kWidth]
  float* values;  // [rows][value heads][kWidth]; the recurrence replaces them with its outputs
  Gates* gates;   // [rows][value heads]
};

inline constexpr int kPrepareRows = 8;
inline constexpr int kPrepareWarps = 4;

// Grid: tiles of rows, and a warp for each vector of a row and one more for the gates. The taps of a row that the
// recurrence will use are the rows just above it, so segments need not be told apart.
struct Prepare : Kernel {
  static constexpr int kThreads = kPrepareWarps * 32;
  Arguments args;
  Prepared prepared;

  [[nodiscard]] Footprint footprint() const { return {.writes = {prepared.keys, prepared.values, prepared.gates}}; }

  __device__ void run(Turn turn) const {
    const int thread = thread_in_warp();
    const int vector = static_cast<int>(blockIdx.y * kPrepareWarps + threadIdx.x / 32);
    const int first = kHistory + static_cast<int>(blockIdx.x) * kPrepareRows;
    const int count = min(kPrepareRows, args.batch.row_count - first);
    const int head = vector - 2 * args.key_heads;
    turn.wait();
    if (head == args.value_heads) {
      for (int i = thread; i < count * args.value_heads; i += 32) {
        const int row = first + i / args.value_heads;
        const int of = i % args.value_heads;
        const Bf16* from = args.projected.row(row) + args.decay_column() + of;
        prepared.gates[row * args.value_heads + of] = gates_of(from[0], from[args.value_heads], expf(args.a_log[of]),
                                                               args.dt_bias[of], args.batch.rows[row].snapshot_slot);
      }
    }
    if (head >= args.value_heads) return;

    const int part = head < 0 ? vector % 2 : kValue;
    const bool present = thread * 4 < args.width_of(part);
    const int column = args.column_of(part, vector / 2, head) + thread * 4;
    float4 taps[4];
    float4 raw[kHistory + kPrepareRows];
#pragma unroll
    for (int i = 0; i < 4; ++i) taps[i] = present ? args.convolution[column + i] : float4{};
#pragma unroll
    for (int i = 0; i < kHistory + kPrepareRows; ++i) {
      raw[i] =
          present && i < kHistory + count ? load_four(args.projected.row(first - kHistory + i) + column) : float4{};
    }
    const int64_t stride = (head < 0 ? 2 * args.key_heads : args.value_heads) * kWidth;
    float* to = (head < 0 ? prepared.keys + vector * kWidth : prepared.values + head * kWidth) + first * stride;
#pragma unroll
    for (int i = 0; i < kPrepareRows; ++i) {
      const float4 made = convolve(part, taps, raw + i, args.query_scale);
      if (i < count) reinterpret_cast<float4*>(to + i * stride)[thread] = made;
    }
  }
};

inline constexpr int kScanWarps = 4;
inline constexpr int kScanThreads = (kScanWarps + 1) * 32;

inline constexpr int kScanColumns = kScanWarps * kWarpColumns;
inline constexpr int kScanBlocksPerHead = kWidth / kScanColumns;
inline constexpr int kScanTile = 32;  // rows

// Copies are fast only to places that lie in their 128 bytes as the sources do.
struct alignas(128) ScanRow {
  float query[kWidth];
  float key[kWidth];
  float value[kScanColumns];
  Gates gates;
};

// Two tiles, and a row for the last look ahead to land in.
inline constexpr size_t kScanSharedBytes = (2 * kScanTile + 1) * sizeof(ScanRow);

// Rows `row` to `last`. A row's output is read while the next row's correction crosses threads, and each key is
// fetched a step early, so that the lone warp seldom stalls.
__device__ inline void scan_rows(State& state, const ScanRow* row, const ScanRow* last, float* output, int stride) {
  const int column = State::own_column(warp_index());
  Slice key(row->key);
  state.update(key, row->gates.decay, state.correction(key, row->value[column], row->gates));
  key = Slice(row[1].key);
#pragma unroll 2
  for (; row != last; ++row, output += stride) {
    const Slice query(row->query);
    const Gates gates = row[1].gates;
    const State::Correction correction = state.correction(key, row[1].value[column], gates);
    const Slice next_key(row[2].key);
    const float read = state.read(query);
    state.update(key, gates.decay, correction);
    if (State::writes_output()) *output = read;
    key = next_key;
  }
  const float read = state.read(Slice(row->query));
  if (State::writes_output()) *output = read;
}

// The block's last warp only fetches, a tile ahead of the others.
__device__ inline void fetch_segment(const Arguments& args, const Prepared& prepared, const Segment& segment) {
  const int thread = thread_in_warp();
  const int head = static_cast<int>(blockIdx.x) / kScanBlocksPerHead;
  const int64_t first = segment.first_row + kHistory;
  const float* keys = prepared.keys + (first * args.key_heads + args.key_head_of(head)) * 2 * kWidth + thread * 4;
  const float* values = prepared.values + first * args.value_heads * kWidth + blockIdx.x * kScanColumns + thread * 4;
  const Gates* gates = prepared.gates + (first + thread) * args.value_heads + head;
  for (int left = segment.rows - kHistory, stage = 0; left > 0; left -= kScanTile, stage ^= 1) {
    ScanRow* tile = dynamic_shared<ScanRow>() + stage * kScanTile;
    if (thread < left) copy_async(&tile[thread].gates, gates);
    gates += kScanTile * args.value_heads;
#pragma unroll 4
    for (int row = 0; row < min(kScanTile, left); ++row) {
      copy_async(tile[row].query + thread * 4, keys);
      copy_async(tile[row].key + thread * 4, keys + kWidth);
      if (thread * 4 < kScanColumns) copy_async(tile[row].value + thread * 4, values);
      keys += args.key_heads * 2 * kWidth;
      values += args.value_heads * kWidth;
    }
    commit_copies();
    wait_for_copies<0>();
    sync_group(1, kScanThreads);
  }
  sync_group(1, kScanThreads);
}

__device__ inline void scan_segment(const Arguments& args, const Prepared& prepared, const Segment& segment) {
  ScanRow* tiles = dynamic_shared<ScanRow>();
  const int head = static_cast<int>(blockIdx.x) / kScanBlocksPerHead;
  const int warp = static_cast<int>(blockIdx.x % kScanBlocksPerHead * kScanWarps + threadIdx.x / 32);
  const int thread = thread_in_warp();
  const int end = segment.first_row + segment.rows;
  const int stride = args.value_heads * kWidth;
  float* outputs = prepared.values + head * kWidth + State::own_column(warp);
  State state;
  state.load(args.head_in(segment.slot, head), warp, false);
  for (int first = segment.first_row + kHistory, stage = 0; first < end; first += kScanTile, stage ^= 1) {
    sync_group(1, kScanThreads);
    const ScanRow* tile = tiles + stage * kScanTile;
    const int count = min(kScanTile, end - first);
    const uint32_t snapshots = __ballot_sync(kWholeWarp, thread < count && tile[thread].gates.snapshot_slot != kNone);
    for (int row = 0; row < count;) {
      const int last = (snapshots >> row) != 0 ? row + __ffs(static_cast<int>(snapshots >> row)) - 1 : count - 1;
      scan_rows(state, tile + row, tile + last, outputs + int64_t{first + row} * stride, stride);
      if ((snapshots >> row) != 0) state.store(args.head_in(tile[last].gates.snapshot_slot, head), warp);
      row = last + 1;
    }
  }
  state.store(args.head_in(segment.slot, head), warp);
  sync_group(1, kScanThreads);
}

// Grid: halves of value heads, and a few layers that take the prompt segments in turn.
struct Scan : Kernel {
  static constexpr int kThreads = kScanThreads;
  static constexpr int kMaxSharedBytes = kScanSharedBytes;
  static constexpr int kHopperSharedBytes = kLoneBlockSharedBytes;
  Arguments args;
  Prepared prepared;

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {args.batch.segments}, .writes = {prepared.values, {args.batch, args.offset}}};
  }

  __device__ void run(Turn turn) const {
    unsigned seen = 0;
    for (int base = 0; base < args.batch.segment_count; base += 32) {
      const int index = base + thread_in_warp();
      uint32_t prompts =
          __ballot_sync(kWholeWarp, index < args.batch.segment_count && is_prompt(args.batch.segments[index]));
      for (; prompts != 0; prompts &= prompts - 1) {
        if (seen == blockIdx.y) turn.wait();
        if (seen++ % gridDim.y != blockIdx.y) continue;
        const Segment segment = args.batch.segments[base + __ffs(static_cast<int>(prompts)) - 1];
        warp_index() < kScanWarps ? scan_segment(args, prepared, segment) : fetch_segment(args, prepared, segment);
      }
    }
    if (seen <= blockIdx.y) turn.skip();
  }
};

inline constexpr int kFinishWarps = 4;
inline constexpr int kFinishRows = 8;

__device__ inline void save_history(const Arguments& args, int slot, int row, int head) {
  const int thread = thread_in_warp();
  uint2* to = reinterpret_cast<uint2*>(args.history_in(slot, head)) + thread;
  for (int i = 0; i < kHistory * kConvolved; ++i) {
    const int part = i % kConvolved;
    const Bf16* from =
        args.projected.row(row + 1 - kHistory + i / kConvolved) + args.column_of(part, args.key_head_of(head), head);
    to[i * 32] = thread * 4 < args.width_of(part) ? reinterpret_cast<const uint2*>(from)[thread] : uint2{};
  }
}

// Grid: tiles of rows, and a warp for each value head. It also writes the raw rows that go with each state the
// recurrence stored.
struct Finish : Kernel {
  static constexpr int kThreads = kFinishWarps * 32;
  Arguments args;
  Prepared prepared;
  Tiling tiling;

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {args.batch.segments}, .writes = {args.out, {args.batch, args.offset}}};
  }

  __device__ void run(Turn turn) const {
    const int thread = thread_in_warp();
    const int head = static_cast<int>(blockIdx.y) * kFinishWarps + warp_index();
    const bool present = thread * 4 < args.value_width;
    const float4 weight = present ? reinterpret_cast<const float4*>(args.norm)[thread] : float4{};
    const RowTile tile = find_tile(args.batch, tiling, static_cast<int>(blockIdx.x));
    const Segment segment = args.batch.segments[tile.segment];
    turn.wait();
    if (tile.rows == 0 || head >= args.value_heads) return;
    float4 outputs[kFinishRows];
    float4 gates[kFinishRows];
#pragma unroll
    for (int i = 0; i < kFinishRows; ++i) {
      const int row = tile.first_row + min(i, tile.rows - 1);
      outputs[i] =
          reinterpret_cast<const float4*>(prepared.values)[(int64_t{row} * args.value_heads + head) * 32 + thread];
      gates[i] = present ? load_four(args.projected.row(row) + args.column_of(kGate, 0, head) + thread * 4) : float4{};
    }
    const int skipped = segment.first_row + kHistory - tile.first_row;
    const bool own_row = thread >= skipped && thread < tile.rows;
    const int snapshot_slot = own_row ? args.batch.rows[tile.first_row + thread].snapshot_slot : kNone;
    if (!is_prompt(segment)) return;
#pragma unroll
    for (int i = 0; i < kFinishRows; ++i) {
      const uint2 gated = gated_output(args, outputs[i], weight, gates[i]);
      if (present && i >= skipped && i < tile.rows) {
        reinterpret_cast<uint2*>(args.out.row(tile.first_row + i) + head * args.value_width)[thread] = gated;
      }
    }
    const int end = segment.first_row + segment.rows;
    if (tile.first_row + tile.rows == end) save_history(args, segment.slot, end - 1, head);
    for (uint32_t left = __ballot_sync(kWholeWarp, snapshot_slot != kNone); left != 0; left &= left - 1) {
      const int i = __ffs(static_cast<int>(left)) - 1;
      save_history(args, __shfl_sync(kWholeWarp, snapshot_slot, i), tile.first_row + i, head);
    }
  }
};

}  // namespace lockstep::cuda::delta_net
