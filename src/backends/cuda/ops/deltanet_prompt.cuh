// DeltaNet over prompts. Only the products with the state are serial, so the convolution and each chunk's triangles
// come before them and the output's norm after them, each in a launch bound by memory. The serial part is bound by the
// latency of one warp's products. A warp has a scheduler to itself, and a head spans two blocks.
#pragma once

#include "backends/cuda/ops/deltanet_layout.cuh"
#include "backends/cuda/primitives/handover_ring.cuh"

namespace lockstep::cuda::delta_net {

struct PreparedKeys {
  Tile vectors[2];  // kQuery, kKey
};

struct alignas(128) PreparedHead {
  Tile values;
  Mixing mixing;
  Step steps[kChunk];
  int32_t snapshot_slots[kChunk];
};

// A chunk's index is its first row in the pass, over kChunk.
struct Prepared {
  PreparedKeys* keys;   // [chunks][key heads]
  PreparedHead* heads;  // [chunks][value heads]
  Outputs* outputs;     // likewise
};

struct PromptChunk {
  int first_row = 0;
  int rows = 0;              // 0: there is no such chunk
  int32_t ends_in_slot = 0;  // kNone unless it is its segment's last
};

// All threads of a warp call this together.
__device__ inline PromptChunk find_chunk(const Batch& batch, int index) {
  for (int base = 0; base < batch.segment_count; base += 32) {
    PromptChunk own;
    if (base + thread_in_warp() < batch.segment_count) {
      const Segment& segment = batch.segments[base + thread_in_warp()];
      const int start = segment.first_row + leading_rows(segment);
      const int first = index * kChunk + start % kChunk;
      const int left = segment.first_row + segment.rows - first;
      if (is_prompt(segment) && first >= start) own = {first, min(kChunk, left), left <= kChunk ? segment.slot : kNone};
    }
    if (!__any_sync(kWholeWarp, own.rows > 0)) continue;
    const auto found = [&](int value) { return __reduce_add_sync(kWholeWarp, own.rows > 0 ? value : 0); };
    return {found(own.first_row), found(own.rows), found(own.ends_in_slot)};
  }
  return {};
}

// Grid: key heads, chunks. A warp convolves the query, the key or a value head, and then makes a value head's Mixing.
struct Prepare : Kernel {
  static constexpr int kWarps = 5;
  static constexpr int kThreads = kWarps * 32;
  static constexpr int kBlocksPerMultiprocessor = kIsDatacentreBlackwell ? 3 : 4;
  Arguments args;
  Prepared prepared;

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {args.batch.segments}, .writes = {prepared.keys, prepared.heads}};
  }

  __device__ void run(Turn turn) const {
    __shared__ PreparedKeys shared;
    __shared__ SolverRoom rooms[kWarps];
    const auto key_head = static_cast<int>(blockIdx.x);
    const auto index = static_cast<int>(blockIdx.y);
    const PromptChunk chunk = find_chunk(args.batch, index);
    if (chunk.rows == 0) return turn.skip();
    turn.wait();
    const int group = args.value_heads / args.key_heads;
    const int first_head = key_head * group;
    PreparedHead* heads = prepared.heads + index * args.value_heads;
#pragma unroll 1
    for (int vector = uniform(warp_index()); vector < kValue + group; vector += kWarps) {
      const int head = first_head + vector - kValue;
      if (vector >= kValue) {
        convolve_rows(chunk, kValue, args.column_of(kValue, key_head, head), heads[head].values);
        make_steps(chunk, head, heads[head]);
      } else {
        convolve_rows(chunk, vector, args.column_of(vector, key_head, 0), shared.vectors[vector]);
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int task = uniform(warp_index()); task < 2 * group; task += kWarps) {
      PreparedHead& head = heads[first_head + task / 2];
      const Decays decays(head.steps[thread_index() % kChunk]);
      if (task % 2 == 1) {
        decays.make_solver(head.mixing, shared.vectors[kKey], rooms[warp_index()], kChunk);
      } else {
        decays.make_reader(head.mixing, shared.vectors[kQuery], shared.vectors[kKey]);
      }
    }
    auto* to = reinterpret_cast<uint4*>(prepared.keys + index * args.key_heads + key_head);
    for (unsigned piece = threadIdx.x; piece < sizeof(PreparedKeys) / 16; piece += kThreads) {
      to[piece] = reinterpret_cast<const uint4*>(&shared)[piece];
    }
  }

  __device__ __forceinline__ void convolve_rows(const PromptChunk& chunk, int part, int first_column, Tile& to) const {
    const bool present = thread_in_warp() * 4 < args.width_of(part);
    const int column = first_column + thread_in_warp() * 4;
    float4 taps[4];
    uint2 raw[kHistory + kChunk];
#pragma unroll
    for (int i = 0; i < 4; ++i) taps[i] = present ? args.convolution[column + i] : float4{};
    const Bf16* from = args.projected.row(chunk.first_row - kHistory) + column;
#pragma unroll
    for (int i = 0; i < kHistory + kChunk; ++i) {
      const bool exists = present && i < kHistory + chunk.rows;
      raw[i] = exists ? *reinterpret_cast<const uint2*>(from + i * args.projected.stride) : uint2{};
    }
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float4 rows[] = {widened(raw[i]), widened(raw[i + 1]), widened(raw[i + 2]), widened(raw[i + 3])};
      const uint2 made = convolve(part, taps, rows, args.query_scale);
      to.four(i) = i < chunk.rows ? made : uint2{};
    }
  }

  __device__ void make_steps(const PromptChunk& chunk, int head, PreparedHead& to) const {
    const int place = thread_in_warp();
    if (place >= kChunk) return;
    const int row = chunk.first_row + min(place, chunk.rows - 1);
    const Bf16* from = args.projected.row(row) + args.decay_column() + head;
    const int32_t snapshot_slot = args.batch.rows[row].snapshot_slot;
    const Step step = step_of(from[0], from[args.value_heads], expf(args.a_log[head]), args.dt_bias[head]);
    to.steps[place] = place < chunk.rows ? step : Step{};
    to.snapshot_slots[place] = place < chunk.rows ? snapshot_slot : kNone;
  }
};

inline constexpr int kScanWarps = 4;
inline constexpr int kScanBlocksPerHead = kHeadWarps / kScanWarps;

// Grid: halves of value heads, and a few layers that take the prompt segments in turn. A block's last warp only
// fetches.
struct Scan : Kernel {
  static constexpr int kStages = 6;
  struct Stage {
    PreparedKeys keys;
    PreparedHead head;
  };
  using Ring = HandoverRing<32, kScanWarps>;
  static constexpr int kThreads = (kScanWarps + 1) * 32;
  static constexpr int kMaxSharedBytes = kStages * (sizeof(Stage) + Ring::kEntryBytes);
  static constexpr int kHopperSharedBytes = kLoneBlockSharedBytes;
  Arguments args;
  Prepared prepared;

  __device__ static int head() { return static_cast<int>(blockIdx.x) / kScanBlocksPerHead; }

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {args.batch.segments}, .writes = {prepared.outputs, {args.batch, args.offset}}};
  }

  __device__ void run(Turn turn) const {
    Ring ring(shared_base() + kStages * sizeof(Stage));
    ring.init(kStages);
    __syncthreads();
    unsigned seen = 0;
    for (int base = 0; base < args.batch.segment_count; base += 32) {
      const int index = base + thread_in_warp();
      uint32_t prompts =
          __ballot_sync(kWholeWarp, index < args.batch.segment_count && is_prompt(args.batch.segments[index]));
      for (; prompts != 0; prompts &= prompts - 1) {
        if (seen == blockIdx.y) turn.wait();
        if (seen++ % gridDim.y != blockIdx.y) continue;
        const Segment segment = args.batch.segments[base + __ffs(static_cast<int>(prompts)) - 1];
        const int first = segment.first_row + leading_rows(segment);
        const int end = segment.first_row + segment.rows;
        uniform(warp_index()) < kScanWarps ? scan(ring, first, end, segment.slot) : fetch(ring, first, end);
      }
    }
    if (seen <= blockIdx.y) turn.skip();
  }

  template <typename T>
  __device__ static void copy(T& to, const T& from) {
#pragma unroll
    for (unsigned first = 0; first < sizeof(T) / 16; first += 32) {
      const unsigned piece = first + threadIdx.x % 32;
      if (piece < sizeof(T) / 16)
        copy_async(reinterpret_cast<uint4*>(&to) + piece, reinterpret_cast<const uint4*>(&from) + piece);
    }
  }

  __device__ void fetch(Ring& ring, int first, int end) const {
    const int key_head = args.key_head_of(head());
#pragma unroll 1
    for (; first < end; first += kChunk, ring.advance(kStages)) {
      Stage& stage = dynamic_shared<Stage>()[ring.index()];
      ring.wait_until_emptied();
      copy(stage.keys, prepared.keys[first / kChunk * args.key_heads + key_head]);
      copy(stage.head, prepared.heads[first / kChunk * args.value_heads + head()]);
      arrive_after_copies(ring.filled());
    }
    commit_copies();
    wait_for_copies<0>();
  }

  __device__ __forceinline__ void scan(Ring& ring, int first, int end, int slot) const {
    const int warp = static_cast<int>(blockIdx.x) % kScanBlocksPerHead * kScanWarps + warp_index();
    State state;
    state.load(args.head_in(slot, head()).state, warp, false);
#pragma unroll 1
    for (; first < end; first += kChunk, ring.advance(kStages)) {
      const Stage& stage = dynamic_shared<Stage>()[ring.index()];
      const Mixing& mixing = stage.head.mixing;
      const Tile& keys = stage.keys.vectors[kKey];
      ring.wait_until_filled();
      const int32_t snapshot_slot = stage.head.snapshot_slots[thread_index() % kChunk];
      const uint32_t snapshots = __ballot_sync(kWholeWarp, snapshot_slot != kNone) >> kChunk;
      const auto save = [&](uint32_t places) {
#pragma unroll 1
        for (; places != 0; places &= places - 1) {
          state.store(args.head_in(stage.head.snapshot_slots[__ffs(static_cast<int>(places)) - 1], head()).state, warp);
        }
      };
      constexpr uint32_t kLast = 1U << (kChunk - 1);
      save(snapshots & ~kLast);
      if (end - first < kChunk) state.store(args.head_in(slot, head()).state, warp);
      const State::Recalled recalled = state.recall(keys, stage.keys.vectors[kQuery]);
      const Square changes = State::changes(recalled, mixing, stage.head.values, warp);
      state.close(mixing, changes, keys);
      State::read(recalled, mixing, changes, warp, prepared.outputs[first / kChunk * args.value_heads + head()]);
      save(snapshots & kLast);
      arrive_as_warp(ring.emptied());
    }
    if (first == end) state.store(args.head_in(slot, head()).state, warp);
  }
};

// Grid: a warp for each value head, chunks. It also saves the rows that go with each state that Scan saved.
struct Finish : Kernel {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * 32;
  static constexpr int kBlocksPerMultiprocessor = 3;
  Arguments args;
  Prepared prepared;

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {args.batch.segments}, .writes = {args.out, {args.batch, args.offset}}};
  }

  __device__ void run(Turn turn) const {
    const int thread = thread_in_warp();
    const int head = static_cast<int>(blockIdx.x) * kWarps + warp_index();
    const int group = args.value_heads / args.key_heads;
    const int out_column = head / group * args.key_head_step + head % group * args.value_head_step;
    const bool present = thread * 4 < args.value_width;
    const float4 weight = present ? reinterpret_cast<const float4*>(args.norm)[thread] : float4{};
    const PromptChunk chunk = find_chunk(args.batch, static_cast<int>(blockIdx.y));
    if (chunk.rows == 0) return turn.skip();
    turn.wait();
    if (head >= args.value_heads) return;
    auto* out = reinterpret_cast<uint2*>(args.out.row(chunk.first_row) + out_column) + thread;
    const auto* in =
        reinterpret_cast<const uint2*>(args.projected.row(chunk.first_row) + args.column_of(kGate, 0, head)) + thread;
    float4 outputs[kChunk] = {};
    uint2 gates[kChunk] = {};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (!present || i >= chunk.rows) continue;
      outputs[i] = prepared.outputs[blockIdx.y * args.value_heads + head].four(i);
      gates[i] = in[i * (args.projected.stride / 4)];
    }
    const int snapshot_slot = thread < chunk.rows ? args.batch.rows[chunk.first_row + thread].snapshot_slot : kNone;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const uint2 gated = gated_output(args, outputs[i], weight, widened(gates[i]));
      if (present && i < chunk.rows) out[i * (args.out.stride / 4)] = gated;
    }
    // The thread after the chunk's last stands for the segment's own slot.
    const int slot = thread == kChunk ? chunk.ends_in_slot : snapshot_slot;
#pragma unroll 1
    for (uint32_t left = __ballot_sync(kWholeWarp, slot != kNone); left != 0; left &= left - 1) {
      const int place = __ffs(static_cast<int>(left)) - 1;
      save(args.head_in(__shfl_sync(kWholeWarp, slot, place), head), chunk, min(place + 1, chunk.rows), head);
    }
  }

  __device__ void save(SavedHead& to, const PromptChunk& chunk, int end, int head) const {
    const int thread = thread_in_warp();
    const int key_head = args.key_head_of(head);
    PreparedHead& from = prepared.heads[blockIdx.y * args.value_heads + head];
    Tile& keys = prepared.keys[blockIdx.y * args.key_heads + key_head].vectors[kKey];
    if (thread < kChunk) to.steps[thread] = from.steps[thread];
    for (int place = 0; place < end % kChunk; ++place) {
      to.keys.four(place) = keys.four(place);
      to.values.four(place) = from.values.four(place);
    }
    for (int i = 0; i < kHistory * kConvolved; ++i) {
      const int part = i % kConvolved;
      const Bf16* raw =
          args.projected.row(chunk.first_row + end - kHistory + i / kConvolved) + args.column_of(part, key_head, head);
      reinterpret_cast<uint2*>(to.history)[i * 32 + thread] =
          thread * 4 < args.width_of(part) ? reinterpret_cast<const uint2*>(raw)[thread] : uint2{};
    }
  }
};

}  // namespace lockstep::cuda::delta_net
