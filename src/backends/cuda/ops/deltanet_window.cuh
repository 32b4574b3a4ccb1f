// DeltaNet in one launch: a block takes one value head of one segment, with the state in registers, through the chunks
// that its pending and own rows fall into. It works the open chunk out anew from its saved rows, and writes the state
// only when committed rows close a chunk. One lane is bound by latency, and many by the read of the state.
#pragma once

#include "backends/cuda/ops/deltanet_layout.cuh"

namespace lockstep::cuda::delta_net {

static_assert(kHeadWarps * 32 == kChunk * kRowPieces);

struct alignas(128) WindowShared {
  // Shuffled within each 128 bytes, so that threads with four neighbouring channels read different banks.
  __device__ float4& taps(int part, int channel) { return shuffled_taps[part][channel ^ (channel / 8 % 4)]; }

  float4 shuffled_taps[kConvolved][kWidth];
  float4 norm[32];
  uint4 raw[kHistory + kChunk][kConvolved + 1][kRowPieces];
  Tile vectors[kConvolved];
  Outputs outputs;
  Mixing mixing;
  Step steps[kChunk];
  SolverRoom room;
  int32_t snapshot_slots[kChunk];
  float rate;
  float dt_bias;
};

// Rows are numbered from the segment's first, so pending rows are negative. A place is a row's index in its chunk.
// Outside the products the warps take the rows in turn, and the last two make the chunk's triangles.
class Walk {
 public:
  __device__ Walk(const Arguments& args, const Segment& segment, WindowShared& shared)
      : args_(args),
        segment_(segment),
        shared_(shared),
        first_place_((segment.position - segment.pending_rows) % kChunk),
        origin_(-segment.pending_rows - first_place_) {}

  __device__ static int head() { return static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x); }

  // The rows that this chunk has yet to take.
  [[nodiscard]] __device__ int first_row() const { return origin_ + first_place_; }
  [[nodiscard]] __device__ int chunk_end() const { return origin_ + kChunk; }

  __device__ void start() {
    const int position = segment_.position - segment_.pending_rows;
    const SavedHead& saved = args_.head_in(segment_.slot, head());
    state_.load(saved.state, warp_index(), position < kChunk);
    if (makes_solver()) {
      if (thread_in_warp() < segment_.rows) prefetch_to_l2(args_.batch.rows + segment_.first_row + thread_in_warp());
      shared_.rate = expf(args_.a_log[head()]);
      shared_.dt_bias = args_.dt_bias[head()];
    }
    if (threadIdx.x < kHistoryPieces) copy_async(history_piece(first_place_), history_piece(saved), position > 0);
    const bool kept = thread_index() / kRowPieces < first_place_;
    copy_async(piece_of(shared_.vectors[kKey]), piece_of(saved.keys), kept);
    copy_async(piece_of(shared_.vectors[kValue]), piece_of(saved.values), kept);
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
    if (warp_index() == 1 && thread_in_warp() < kChunk / 2) {
      copy_async(&shared_.steps[2 * thread_in_warp()], &saved.steps[2 * thread_in_warp()]);
    }
  }

  __device__ void fetch_rows(int first, int end) const {
#pragma unroll 1
    for (int row = first + warp_index(); row < end; row += kHeadWarps) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int part = own_part(half);
        const bool present = own_piece() * 8 < args_.width_of(2 * half) && (row >= 0 || part != kGate);
        copy_async(raw(row, part) + own_piece(), source(row) + (present ? column_of(part) + own_piece() * 8 : 0),
                   present);
      }
    }
  }

  // Takes the fetched rows before `end`, and saves what they commit.
  __device__ void run_chunk(int end, int committed) {
    const Decays decays = prepare(end);
    if (makes_solver()) {
      decays.make_solver(shared_.mixing, shared_.vectors[kKey], shared_.room, end - origin_);
    } else if (makes_triangle()) {
      decays.make_reader(shared_.mixing, shared_.vectors[kQuery], shared_.vectors[kKey]);
    }
    const State::Recalled recalled = state_.recall(shared_.vectors[kKey], shared_.vectors[kQuery]);
    __syncthreads();
    const Square changes = State::changes(recalled, shared_.mixing, shared_.vectors[kValue], warp_index());
    State::read(recalled, shared_.mixing, changes, warp_index(), shared_.outputs);
    __syncthreads();
#pragma unroll 1
    for (int row = max(first_row(), 0) + warp_index(); row < end; row += kHeadWarps) finish(row);

    // Bits 2 p and 2 p + 1 ask for the state after place p in a snapshot's slot and in the lane's.
    const auto thread = static_cast<int>(thread_anew());
    const int row = origin_ + thread / 2;
    const bool wanted =
        thread % 2 == 0 ? shared_.snapshot_slots[thread / 2] != kNone : row + 1 == committed && row >= first_row();
    bool closes = end == chunk_end();
#pragma unroll 1
    for (uint32_t left = __ballot_sync(kWholeWarp, wanted); left != 0 || closes; left &= left - 1) {
      const int bit = __ffs(static_cast<int>(left)) - 1;
      if (closes && (left == 0 || bit / 2 == kChunk - 1)) {
        state_.close(shared_.mixing, changes, shared_.vectors[kKey]);
        closes = false;
      }
      if (left != 0) save(bit % 2 == 0 ? shared_.snapshot_slots[bit / 2] : segment_.slot, bit / 2 + 1);
    }
  }

  __device__ void open_next_chunk() {
    const uint4 piece = threadIdx.x < kHistoryPieces ? *history_piece(kChunk) : uint4{};
    __syncthreads();
    if (threadIdx.x < kHistoryPieces) *history_piece(0) = piece;
    *piece_of(shared_.vectors[kKey]) = *piece_of(shared_.vectors[kValue]) = {};
    origin_ += kChunk;
    first_place_ = 0;
  }

 private:
  static constexpr int kHistoryPieces = kHistory * kConvolved * kRowPieces;

  // The last warps seldom have a row.
  __device__ static bool makes_triangle() { return warp_index() >= kHeadWarps - 2; }
  __device__ static bool makes_solver() { return warp_index() == kHeadWarps - 1; }
  __device__ static uint4* piece_of(Tile& tile) { return &tile.pieces[threadIdx.x / kRowPieces][own_piece()]; }
  __device__ static const uint4* piece_of(const Tile& tile) {
    return &tile.pieces[threadIdx.x / kRowPieces][own_piece()];
  }
  [[nodiscard]] __device__ int column_of(int part) const {
    return args_.column_of(part, static_cast<int>(blockIdx.y), head());
  }
  [[nodiscard]] __device__ uint4* raw(int row, int part) const { return shared_.raw[kHistory + row - origin_][part]; }
  [[nodiscard]] __device__ float4 raw_four(int row, int part) const {
    return widened(reinterpret_cast<const uint2*>(raw(row, part))[thread_in_warp()]);
  }
  // This thread's piece of the kHistory rows before a place.
  [[nodiscard]] __device__ uint4* history_piece(int place) const {
    const int part = (kIsDatacentreBlackwell ? thread_index() : static_cast<int>(thread_index_anew())) / kRowPieces;
    return &shared_.raw[place + part / kConvolved][part % kConvolved][own_piece()];
  }
  __device__ static const uint4* history_piece(const SavedHead& saved) {
    return reinterpret_cast<const uint4*>(saved.history) + threadIdx.x;
  }
  [[nodiscard]] __device__ const Bf16* source(int row) const {
    return row < 0 ? args_.log_row(segment_.pending_log_row + segment_.pending_rows + row)
                   : args_.projected.row(segment_.first_row + row);
  }
  [[nodiscard]] __device__ Bf16* logged(int row) const {
    return args_.log_row(segment_.log_row + row - segment_.committed_rows);
  }

  // Of a row, a thread moves one piece of the query or key, and one of the value or gate.
  __device__ static int own_part(int half) { return 2 * half + thread_in_warp() / kRowPieces; }
  __device__ static int own_piece() { return thread_index() % kRowPieces; }

  // Only the warps that make a triangle get decays.
  [[nodiscard]] __device__ Decays prepare(int end) {
    const auto place = static_cast<int>(thread_anew() % kChunk);
    const int step_row = origin_ + place;
    const bool has_step = makes_triangle() && place >= first_place_ && step_row < end;
    Bf16 a{};
    Bf16 b{};
    int32_t snapshot_slot = kNone;
    if (has_step) {
      const Bf16* from = source(step_row) + (step_row < 0 ? args_.channels() : args_.decay_column()) + head();
      a = from[0];
      b = from[args_.value_heads];
      if (step_row >= 0) snapshot_slot = args_.batch.rows[segment_.first_row + step_row].snapshot_slot;
    }
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();

#pragma unroll 1
    for (int row = first_row() + warp_index(); row < end; row += kHeadWarps) {
      make_vectors(row);
      if (row >= segment_.committed_rows) log_row(row);
    }
    Decays decays{};
    if (makes_triangle()) {
      const Step step = has_step               ? step_of(a, b, shared_.rate, shared_.dt_bias)
                        : place < first_place_ ? shared_.steps[place]
                                               : Step{};
      decays = Decays(step);
      if (makes_solver() && thread_in_warp() < kChunk) {
        if (has_step) shared_.steps[place] = step;
        shared_.snapshot_slots[place] = snapshot_slot;
        if (has_step && step_row >= segment_.committed_rows) {
          Bf16* to = logged(step_row) + args_.channels() + head();
          to[0] = a;
          to[args_.value_heads] = b;
        }
      }
    }
    __syncthreads();
    return decays;
  }

  // The first value head of a key head logs the query and key.
  __device__ void log_row(int row) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int part = own_part(half);
      if (own_piece() * 8 >= args_.width_of(2 * half) || (half == 0 ? blockIdx.x != 0 : part == kGate)) continue;
      reinterpret_cast<uint4*>(logged(row) + column_of(part))[own_piece()] = raw(row, part)[own_piece()];
    }
  }

  __device__ void make_vectors(int row) const {
    uint2 made[kConvolved];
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
    for (int part = 0; part < kConvolved; ++part) shared_.vectors[part].four(row - origin_) = made[part];
  }

  // The lane as it is before place `end`. Its own slot already has what this pass found there.
  __device__ void save(int slot, int end) const {
    SavedHead& to = args_.head_in(slot, head());
    const bool adds = slot == segment_.slot && origin_ <= -segment_.pending_rows && end < kChunk;
    if (!adds) state_.store(to.state, warp_index());
    if (const int place = thread_index() / kRowPieces; place >= (adds ? first_place_ : 0) && place < end % kChunk) {
      *piece_of(to.keys) = *piece_of(shared_.vectors[kKey]);
      *piece_of(to.values) = *piece_of(shared_.vectors[kValue]);
      if (own_piece() == 0) to.steps[place] = shared_.steps[place];
    }
    if (threadIdx.x < kHistoryPieces) reinterpret_cast<uint4*>(to.history)[threadIdx.x] = *history_piece(end);
  }

  __device__ void finish(int row) const {
    const uint2 gated =
        gated_output(args_, shared_.outputs.four(row - origin_), shared_.norm[thread_in_warp()], raw_four(row, kGate));
    Bf16* to = args_.out.row(segment_.first_row + row) +
               (blockIdx.y * args_.key_head_step + blockIdx.x * args_.value_head_step);
    if (thread_in_warp() * 4 < args_.value_width) reinterpret_cast<uint2*>(to)[thread_in_warp()] = gated;
  }

  const Arguments& args_;
  const Segment& segment_;
  WindowShared& shared_;
  int first_place_;  // those before it came from the slot
  int origin_;       // the row at place 0
  State state_;
};

// Grid: the value heads of a key head, key heads, segments.
struct Window : Kernel {
  static constexpr int kThreads = kHeadWarps * 32;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr int kMaxSharedBytes = sizeof(WindowShared);
  static constexpr int kHopperSharedBytes = kLoneBlockSharedBytes;
  Arguments args;
  bool releases_early;

  [[nodiscard]] Footprint footprint() const {
    const Region state(args.batch, args.offset);
    return {.early_reads = {args.batch.segments, state}, .writes = {args.out, state}, .releases_early = releases_early};
  }

  __device__ void run(Turn turn) const {
    const Segment segment = args.batch.segments[blockIdx.z];
    const int rows = args.splits_prompts && is_prompt(segment) ? leading_rows(segment) : segment.rows;
    if (rows + segment.pending_rows == 0) return turn.skip();
    Walk walk(args, segment, *dynamic_shared<WindowShared>());
    walk.start();
#pragma unroll 1
    while (true) {
      const int end = min(walk.chunk_end(), rows);
      walk.fetch_rows(walk.first_row(), min(end, 0));
      // True once: in the chunk with the last pending row, or in the first if there is none.
      if (end >= 0 && walk.first_row() < (segment.pending_rows == 0 ? 1 : 0)) {
        if (releases_early) {
          __syncthreads();
          turn.release_early();
        }
        if (!kIsDatacentreBlackwell) compute_now(turn.stamp);  // or the wait's address is held through the loop
        turn.wait();
      }
      walk.fetch_rows(max(walk.first_row(), 0), end);
      walk.run_chunk(end, min(segment.committed_rows, rows));
      if (end == rows) break;
      walk.open_next_chunk();
    }
  }
};

}  // namespace lockstep::cuda::delta_net
