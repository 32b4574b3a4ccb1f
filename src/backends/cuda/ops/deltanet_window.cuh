// DeltaNet in one launch: a block takes one value head of one segment, with the state in registers, through the
// pending rows and then the segment's own, eight at a time. The state and the pending rows do not depend on the launch
// before, so they are done before the wait. One lane is bound by latency, and many by the read and write of the state.
#pragma once

#include "backends/cuda/ops/deltanet_step.cuh"

namespace lockstep::cuda::delta_net {

inline constexpr int kWindowThreads = kHeadWarps * 32;
inline constexpr int kWindowTile = kHeadWarps;  // rows
inline constexpr int kRawRows = 16;             // a ring: a tile and the rows before it
inline constexpr int kPartChunks = kWidth / 8;  // of 16 bytes
static_assert(kWindowTile + kHistory <= kRawRows);

struct alignas(128) WindowShared {
  // Shuffled within each 128 bytes, so that threads with four neighbouring channels read different banks.
  __device__ float4& taps(int part, int channel) { return shuffled_taps[part][channel ^ (channel / 8 % 4)]; }

  float4 shuffled_taps[kConvolved][kWidth];
  float4 norm[32];
  uint4 raw[kRawRows][kConvolved + 1][kPartChunks];
  float4 vectors[kWindowTile][kConvolved][32];
  float4 outputs[kWindowTile][32];
  Gates gates[kWindowTile];
};

// Rows are numbered from the segment's first, so pending rows are negative. Outside the recurrence a warp takes one row
// of the tile.
class Walk {
 public:
  __device__ Walk(const Arguments& args, const Segment& segment, WindowShared& shared, bool stages_state)
      : args_(args), segment_(segment), shared_(shared), stages_state_(stages_state) {}

  __device__ static int head() { return static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x); }

  __device__ void start() {
    const bool fresh = segment_.position == segment_.pending_rows;
    const std::byte* saved = args_.head_in(segment_.slot, head());
    if (threadIdx.x < kHistoryChunks) {
      copy_async(history_chunk(-segment_.pending_rows), saved + kStateBytes + threadIdx.x * 16, !fresh);
    }
    if (const int channel = thread_index() - kWidth; channel >= 0) {
#pragma unroll
      for (int part = 0; part < kConvolved; ++part) {
        const bool present = channel < args_.width_of(part);
        copy_async(&shared_.taps(part, channel), args_.convolution + (present ? column_of(part) + channel : 0),
                   present);
      }
    }
    if (warp_index() == 0) {
      const bool present = thread_in_warp() * 4 < args_.value_width;
      copy_async(&shared_.norm[thread_in_warp()], args_.norm + (present ? thread_in_warp() * 4 : 0), present);
    }

    state_.load(saved, warp_index(), fresh);
    if (makes_gates()) {
      if (thread_in_warp() < segment_.rows) prefetch_to_l2(args_.batch.rows + segment_.first_row + thread_in_warp());
      rate_ = expf(args_.a_log[head()]);
      dt_bias_ = args_.dt_bias[head()];
    }
  }

  // A tile holds pending rows or own rows, never both.
  __device__ void run_tile(int first, int count, int committed) {
    prepare(first, count);
    const int column = State::own_column(warp_index());
    for (int i = 0; i < count; ++i) {
      const Gates gates = shared_.gates[i];
      const Slice key(vector(i, kKey));
      state_.update(key, gates.decay, state_.correction(key, vector(i, kValue)[column], gates));
      if (first >= 0) {
        const float output = state_.read(Slice(vector(i, kQuery)));
        if (State::writes_output()) reinterpret_cast<float*>(shared_.outputs[i])[column] = output;
      }

      if (first + i + 1 == committed) save(segment_.slot, committed);
      if (gates.snapshot_slot != kNone) save(gates.snapshot_slot, first + i + 1);
    }
    __syncthreads();
    if (first >= 0 && warp_index() < count) finish(first + warp_index());
  }

 private:
  static constexpr int kHistoryChunks = kHistory * kConvolved * kPartChunks;

  // The last warp seldom has a row.
  __device__ static bool makes_gates() { return warp_index() == kHeadWarps - 1; }
  [[nodiscard]] __device__ int column_of(int part) const {
    return args_.column_of(part, static_cast<int>(blockIdx.y), head());
  }
  [[nodiscard]] __device__ uint4* raw(int row, int part) const { return shared_.raw[row & (kRawRows - 1)][part]; }
  [[nodiscard]] __device__ float4 raw_four(int row, int part) const {
    return widened(reinterpret_cast<const uint2*>(raw(row, part))[thread_in_warp()]);
  }
  [[nodiscard]] __device__ const float* vector(int index, int part) const {
    return reinterpret_cast<const float*>(shared_.vectors[index][part]);
  }
  // This thread's piece of the kHistory rows before `end`.
  [[nodiscard]] __device__ uint4* history_chunk(int end) const {
    const int part = thread_index() / kPartChunks;
    return raw(end - kHistory + part / kConvolved, part % kConvolved) + threadIdx.x % kPartChunks;
  }
  [[nodiscard]] __device__ const Bf16* source(int row) const {
    return row < 0 ? args_.log_row(segment_.pending_log_row + segment_.pending_rows + row)
                   : args_.projected.row(segment_.first_row + row);
  }
  [[nodiscard]] __device__ Bf16* logged(int row) const {
    return args_.log_row(segment_.log_row + row - segment_.committed_rows);
  }

  // Of a row, a thread moves one chunk of the query or key, and one of the value or gate.
  __device__ static int own_part(int half) { return 2 * half + thread_in_warp() / kPartChunks; }
  __device__ static int own_chunk() { return thread_in_warp() % kPartChunks; }

  __device__ void prepare(int first, int count) {
    const int row = first + warp_index();
    const int gate_row = first + thread_in_warp();
    const bool has_gates = makes_gates() && thread_in_warp() < count;
    Bf16 a{};
    Bf16 b{};
    int32_t snapshot_slot = kNone;
    if (has_gates) {
      const Bf16* from = source(gate_row) + (first < 0 ? args_.channels() : args_.decay_column()) + head();
      a = from[0];
      b = from[args_.value_heads];
      if (first >= 0) snapshot_slot = args_.batch.rows[segment_.first_row + gate_row].snapshot_slot;
    }
    if (warp_index() < count) fetch_row(row);
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();

    if (warp_index() < count) {
      make_vectors(row);
      if (row >= segment_.committed_rows) log_row(row);
    }
    if (has_gates) {
      shared_.gates[thread_in_warp()] = gates_of(a, b, rate_, dt_bias_, snapshot_slot);
      if (gate_row >= segment_.committed_rows) {
        Bf16* to = logged(gate_row) + args_.channels() + head();
        to[0] = a;
        to[args_.value_heads] = b;
      }
    }
    __syncthreads();
  }

  __device__ void fetch_row(int row) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int part = own_part(half);
      const bool present = own_chunk() * 8 < args_.width_of(2 * half) && (row >= 0 || part != kGate);
      copy_async(raw(row, part) + own_chunk(), source(row) + (present ? column_of(part) + own_chunk() * 8 : 0),
                 present);
    }
  }

  // The first value head of a key head logs the query and key.
  __device__ void log_row(int row) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int part = own_part(half);
      if (own_chunk() * 8 >= args_.width_of(2 * half) || (half == 0 ? blockIdx.x != 0 : part == kGate)) continue;
      reinterpret_cast<uint4*>(logged(row) + column_of(part))[own_chunk()] = raw(row, part)[own_chunk()];
    }
  }

  __device__ void make_vectors(int row) const {
    float4 made[kConvolved];
#pragma unroll
    for (int part = 0; part < kConvolved; ++part) {
      float4 taps[4];
      float4 rows[kConvolutionTaps];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        taps[i] = shared_.taps(part, 4 * thread_in_warp() + i);
        rows[i] = raw_four(row - kHistory + i, part);
      }
      made[part] = convolve(part, taps, rows, args_.query_scale);
    }
#pragma unroll
    for (int part = 0; part < kConvolved; ++part) shared_.vectors[warp_index()][part][thread_in_warp()] = made[part];
  }

  __device__ void save(int slot, int end) const {
    std::byte* to = args_.head_in(slot, head());
    if (stages_state_) {
      constexpr int kWarpBytes = kStateBytes / kHeadWarps;
      std::byte* staging = dynamic_shared<std::byte>() + sizeof(WindowShared);
      wait_for_bulk_stores();
      state_.store(staging, warp_index());
      store_bulk(to + warp_index() * kWarpBytes, staging + warp_index() * kWarpBytes, kWarpBytes);
    } else {
      state_.store(to, warp_index());
    }
    if (threadIdx.x < kHistoryChunks) {
      reinterpret_cast<uint4*>(to + kStateBytes)[threadIdx.x] = *history_chunk(end);
    }
  }

  __device__ void finish(int row) const {
    const uint2 gated = gated_output(args_, shared_.outputs[warp_index()][thread_in_warp()],
                                     shared_.norm[thread_in_warp()], raw_four(row, kGate));
    Bf16* to = args_.out.row(segment_.first_row + row) + head() * args_.value_width;
    if (thread_in_warp() * 4 < args_.value_width) reinterpret_cast<uint2*>(to)[thread_in_warp()] = gated;
  }

  const Arguments& args_;
  const Segment& segment_;
  WindowShared& shared_;
  bool stages_state_;
  float rate_ = 0;
  float dt_bias_ = 0;
  State state_;
};

// Grid: the value heads of a key head, key heads, segments.
struct Window : Kernel {
  static constexpr int kThreads = kWindowThreads;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr int kMaxSharedBytes = sizeof(WindowShared);
  static constexpr int kHopperSharedBytes = kLoneBlockSharedBytes;
  Arguments args;
  int segments_ahead;  // whose state is asked into L2, so that memory stays busy while blocks compute
  // The state leaves by way of shared memory: stores that wait for the memory would hold up the recurrence's loads.
  bool stages_state;
  bool releases_early;

  [[nodiscard]] Footprint footprint() const {
    const Region state(args.batch, args.offset);
    return {.early_reads = {args.batch.segments, state}, .writes = {args.out, state}, .releases_early = releases_early};
  }

  __device__ void run(Turn turn) const {
    const Segment segment = args.batch.segments[blockIdx.z];
    if (threadIdx.x == kThreads - 64) prefetch_state(static_cast<int>(blockIdx.z) + segments_ahead);
    const int rows = args.splits_prompts && is_prompt(segment) ? kHistory : segment.rows;
    const int committed = min(segment.committed_rows, rows);
    if (rows + segment.pending_rows == 0) return turn.skip();
    Walk walk(args, segment, *dynamic_shared<WindowShared>(), stages_state);
    walk.start();
    for (int first = -segment.pending_rows;;) {
      if (first == 0) {
        if (releases_early) {
          __syncthreads();
          turn.release_early();
        }
        turn.wait();
      }
      if (first == rows) break;
      const int count = min(kWindowTile, (first < 0 ? 0 : rows) - first);
      walk.run_tile(first, count, committed);
      first += count;
    }
    wait_for_bulk_stores();
  }

  __device__ void prefetch_state(int index) const {
    if (index >= args.batch.segment_count) return;
    const Segment later = args.batch.segments[index];
    if (later.rows + later.pending_rows > 0) prefetch_range_to_l2(args.head_in(later.slot, Walk::head()), kHeadBytes);
  }
};

}  // namespace lockstep::cuda::delta_net
