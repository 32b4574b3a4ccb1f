// How the piped product's four fetching warps hand jobs and their operands to the eight that multiply.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/input_sums.h"
#include "backends/cuda/matmul/scaled_operands.cuh"
#include "backends/cuda/matmul/weight_ring.cuh"
#include "backends/cuda/primitives/handover_ring.cuh"

namespace lockstep::cuda::piped {

inline constexpr int kWarps = 8;  // that multiply
inline constexpr int kTiles = 2 * kWarps;
inline constexpr int kRows = kTiles * kTileRows;
inline constexpr int kFetchers = 128;  // threads
inline constexpr int kMostTokens = 192;
inline constexpr int kMostStages = 16;
inline constexpr int kJobs = 2;
inline constexpr int kLineBytes = 128;
inline constexpr int kHopperBytes = 227 * 1024;  // of shared memory

// A mix's job ends with stages that hold, in place of bf16 weights, a line of each normed stream for 64 tokens.
inline constexpr int kMixStreams = 4;
inline constexpr int kMixTokens = 64;
inline constexpr int kNormedBytes = kMixStreams * kMixTokens * kLineBytes;

enum class Form : int32_t { kWhole, kSliced, kMix };

struct Task {
  Product product;
  RowsView normed;  // for a mix
  Groups groups;    // no list: consecutive rows
  const int32_t* used_groups = nullptr;
  int32_t* tickets = nullptr;
  int tokens = 0;  // the most in a job
  int token_blocks = 0;
  int row_blocks = 0;    // of a bank
  int slices_apart = 1;  // 1 or all
  int neighbours = 1;    // blocks of tokens that run side by side, so that both operands come from the L2 cache
  int stages = 0;
  int stage_bytes = 0;
  int tile_bytes = 0;  // in a stage, where a warp takes one tile
  bool read_once = false;
  InputSumsView input_sums;
  float4* totals = nullptr;  // with group scales, of the slices so far: [block][tokens / 8][multiplying threads]
};

// Some tokens, and one or two tiles a warp, of one bank.
struct Job {
  int count;  // of tokens; 0 ends the block
  int first_tile;
  int units;
  int line_offsets[kTiles];  // of each tile's first unit in its line
  int rows[kMostTokens];     // of the output
  float scales[kRows];
};

// Shared memory holds this, and then the stages: the weights of each tile, and then the input.
struct alignas(1024) Shared {
  uint4 transposed[kWarps][4][10];  // a matrix, and padding that spreads four over all banks
  uint64_t stage_barriers[kMostStages][2];
  uint64_t job_barriers[kJobs][2];
  Job jobs[kJobs];
  int tickets[kJobs];
};

// A unit lies in its lines of shared memory as it does in those of global memory, which makes its copy fast.
LOCKSTEP_HOST_DEVICE constexpr int tile_bytes(Format format) { return round_up(unit_bytes(format), kLineBytes); }

using Cursor = HandoverRing<kFetchers, kWarps>;

__device__ inline SharedAddress stage_start(const Task& task, SharedAddress base, const Cursor& stage) {
  return base + sizeof(Shared) + stage.index() * task.stage_bytes;
}

// Eight threads copy a line of a token, or of a tile. A block's first job is its own number, and it draws the others
// from a counter, which the last draw leaves at zero.
template <typename Multiplier>
class Feed {
  static constexpr Format F = Multiplier::kFormat;
  static constexpr Form How = Multiplier::kForm;

 public:
  __device__ Feed(const Task& task, SharedAddress base)
      : task_(task),
        base_(base),
        stage_(base + offsetof(Shared, stage_barriers)),
        job_(base + offsetof(Shared, job_barriers)) {}

  __device__ void run() {
    Shared& shared = *dynamic_shared<Shared>();
    const int blocks = grouped() ? *task_.used_groups : task_.token_blocks;
    const int jobs = blocks * across();
    for (auto ticket = static_cast<int>(blockIdx.x); ticket < jobs; job_.advance(kJobs)) {
      const int drawn = thread() == 0 ? atomicAdd(task_.tickets, 1) : 0;
#pragma unroll 1
      for (int columns = describe(ticket, blocks, shared.jobs[job_.index()]); columns > 0; columns -= kColumns)
        fetch_unit(columns);
      if (thread() == 0) {
        if (drawn == jobs - 1) *task_.tickets = 0;
        shared.tickets[job_.index()] = static_cast<int>(gridDim.x) + drawn;
      }
      sync_group(1, kFetchers);
      if constexpr (How == Form::kMix) fetch_normed(shared.jobs[job_.index()]);
      ticket = shared.tickets[job_.index()];
    }
    job_.wait_until_emptied();
    if (thread() == 0) shared.jobs[job_.index()].count = 0;
    arrive_at(job_.filled());
    commit_copies();
    wait_for_copies<0>();
  }

  // In place of `run`, for a block that takes only its own job. Its first weights are fetched before the kernel's wait.
  __device__ void run_one(Turn turn) {
    int columns = describe(static_cast<int>(blockIdx.x), task_.token_blocks, dynamic_shared<Shared>()->jobs[0]);
    const int early = min(task_.stages, ceil_div(columns, kColumns));
#pragma unroll 1
    for (Cursor stage = stage_; stage.index() < early; stage.advance(kMostStages + 1)) fetch_two_tiles(stage);
    turn.wait();
    if (sums_inputs()) {
      // A stage's inputs are summed while the next one's are on their way.
      Cursor summed = stage_;
#pragma unroll 1
      for (int unit = 0; columns > -kColumns; ++unit, columns -= kColumns) {
        if (columns > 0) fetch_unit<false>(columns, unit >= early);
        commit_copies();
        if (unit > 0) sum_inputs(summed);
      }
    } else {
#pragma unroll 1
      for (int unit = 0; columns > 0; ++unit, columns -= kColumns) fetch_unit(columns, unit >= early);
    }
    if constexpr (How == Form::kMix) {
      sync_group(1, kFetchers);
      fetch_normed(dynamic_shared<Shared>()->jobs[0]);
    }
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  static constexpr int kCopies = ceil_div(Multiplier::kMost, kTiles);
  static constexpr int kSumsCopies = ceil_div(Multiplier::kMost, kFetchers);
  static constexpr bool kScaled = F == Format::kScaled;
  // Whether it sums the inputs itself. Its stages then have room for just `kMost` tokens, and it copies them all.
  static constexpr bool kSums = kScaled && Multiplier::kIsShort;
  static constexpr int kColumns = kScaled ? kScaledUnitColumns : kUnitColumns;
  static constexpr int kJobTiles = Multiplier::kJobTiles;

  // Unsigned, since a signed remainder takes registers that a fetching warp lacks.
  __device__ static int thread() { return static_cast<int>(threadIdx.x % kFetchers); }
  __device__ static int own() { return thread() / 8; }  // tile, and first token
  __device__ static int chunk() { return thread() % 8; }
  [[nodiscard]] __device__ bool grouped() const { return task_.groups.list != nullptr; }
  [[nodiscard]] __device__ int across() const {
    return task_.row_blocks * (grouped() ? 1 : task_.product.weights.banks * task_.slices_apart);
  }

  [[nodiscard]] __device__ bool sums_inputs() const { return kSums && task_.product.weights.layout.bias_terms > 0; }

  // Returns the job's columns.
  __device__ int describe(int ticket, int blocks, Job& job) {
    const Packed& weights = task_.product.weights;
    const RowsView& in = task_.product.in;
    const int first_block = ticket / (task_.neighbours * across()) * task_.neighbours;
    const int side_by_side = min(task_.neighbours, blocks - first_block);
    const int within = ticket - first_block * across();
    const int block = first_block + within % side_by_side;
    const int row_block = within / side_by_side;
    const int first_tile = row_block % task_.row_blocks * kJobTiles;
    const int part = row_block / task_.row_blocks;  // a bank, or a slice of one
    const int first_unit = part % task_.slices_apart * weights.slice_units;
    const int columns = min(weights.columns - first_unit * kColumns,
                            (task_.slices_apart > 1 ? weights.slice_units : weights.units) * kColumns);
    const Group group = grouped() ? task_.groups.list[block]
                                  : Group{part / task_.slices_apart, block * task_.tokens,
                                          min(task_.tokens, in.count - block * task_.tokens)};
    const int tile = min(first_tile + own() % kJobTiles, weights.tiles - 1);
    const bool partial = task_.product.out.kind == Output::Kind::kPartial;
    float scales[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      scales[i] = partial ? 1 : weights.row_scale(group.expert, tile * kTileRows + 8 * i + chunk());
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int entry = group.first + min(own() + i * kTiles, group.count - 1);
      inputs_[i] = grouped() ? task_.groups.pairs[entry] : entry;
    }
    if (How == Form::kMix && thread() < group.count) {
#pragma unroll
      for (int stream = 0; stream < kMixStreams; ++stream)
        prefetch_to_l2(normed(group.first + thread(), stream) + first_tile * (kTileRows / kMixStreams));
    }
    tokens_ = group.count - own();
    if constexpr (kJobTiles == kTiles) {
      weights_ = first_tile + own() < weights.tiles ? weights.unit_at(group.expert, tile, first_unit) : nullptr;
    } else {
      const int upper = min(first_tile + 2 * warp_, weights.tiles - 1);
      second_tile_ = uniform(upper + 1 < weights.tiles ? weights.units * weights.unit_stride : 0);
      weights_ = weights.data + uniform_offset(weights.unit_at(group.expert, upper, first_unit) - weights.data);
    }
    input_ = reinterpret_cast<const uint4*>(in.data + (grouped() ? 0 : group.expert * weights.columns)) +
             first_unit * (kColumns / 8) + chunk();
    if constexpr (kScaled && !kSums) {
#pragma unroll
      for (int i = 0; i < kSumsCopies; ++i) {
        const int token = thread() + i * kFetchers;
        const int entry = group.first + min(token, group.count - 1);
        const int row = grouped() ? task_.groups.pairs[entry] / task_.groups.pairs_per_row : entry;
        const int unit = (grouped() ? 0 : group.expert * weights.units) + first_unit;
        sums_[i] =
            task_.input_sums.data != nullptr && token < group.count ? task_.input_sums.place(0, row, unit) : kNone;
      }
    }

    job_.wait_until_emptied();
    if (thread() == 0) {
      job.count = group.count;
      job.first_tile = first_tile;
      job.units = ceil_div(columns, kColumns);
    }
    if (chunk() == 0) job.line_offsets[own()] = line_offset();
#pragma unroll
    for (int i = 0; i < 2; ++i) job.scales[own() * kTileRows + 8 * i + chunk()] = scales[i];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (chunk() == 0) job.rows[own() + i * kTiles] = inputs_[i] + part * in.count;
      const int row = task_.groups.pairs_per_row > 1 ? inputs_[i] / task_.groups.pairs_per_row : inputs_[i];
      inputs_[i] = row * (in.stride / 8);
    }
    arrive_at(job_.filled());
    __syncwarp();
    return columns;
  }

  [[nodiscard]] __device__ int line_offset() const {
    return static_cast<int>(reinterpret_cast<uintptr_t>(weights_) % kLineBytes);
  }

  // Past the last column the input is zeros. The places of absent tokens and tiles hold anything.
  template <bool Arrives = true>
  __device__ void fetch_unit(int columns, bool with_weights = true) {
    stage_.wait_until_emptied();
    const SharedAddress stage = stage_start(task_, base_, stage_);
    if (kJobTiles == kWarps && with_weights) fetch_two_tiles(stage_);
    if (kJobTiles == kTiles && weights_ != nullptr) fetch_weights(stage);
    const SharedAddress input = stage + kJobTiles * (kJobTiles == kWarps ? task_.tile_bytes : tile_bytes(F));
    // The halves of a unit with group scales take turns, eight tokens at a time.
    constexpr int kHalves = kColumns / kUnitColumns;
    const SharedAddress to = input + (thread() ^ own() % 8) * 16 + (kScaled ? own() / 8 * 8 * kLineBytes : 0);
    const auto copy_tokens = [&](auto is_present) {
#pragma unroll
      for (int i = 0; i < kCopies * kHalves; ++i) {
        const int half = i % kHalves;
        if (kSums || i / kHalves * kTiles < tokens_) {
          copy_async(to + (i - half) * kFetchers * 16 + half * 8 * kLineBytes, input_ + inputs_[i / kHalves] + 8 * half,
                     is_present(half));
        }
      }
    };
    if (kScaled && !kSums && columns >= kColumns) {
      copy_tokens([](int /*half*/) { return true; });
    } else {
      copy_tokens([&](int half) { return half * kUnitColumns + chunk() * 8 < columns; });
    }
    input_ += kColumns / 8;
    if constexpr (kScaled && !kSums) fetch_sums(input + 2 * task_.tokens * kLineBytes);
    if constexpr (Arrives) arrive_after_copies(stage_.filled());
    stage_.advance(task_.stages);
  }

  __device__ void fetch_weights(SharedAddress stage) {
    const int first = chunk() * 16 - line_offset();
    const SharedAddress to = stage + own() * tile_bytes(F) + chunk() * 16;
#pragma unroll
    for (int line = 0; line < tile_bytes(F); line += kLineBytes) {
      const bool inside =
          (line > 0 || first >= 0) && (line + kLineBytes <= unit_bytes(F) || first + line < unit_bytes(F));
      if (inside) copy_async(to + line, weights_ + first + line);
    }
    weights_ += unit_bytes(F);
  }

  // Where a job has only eight, each warp copies two. The last tile stands in for absent ones.
  __device__ void fetch_two_tiles(const Cursor& stage) {
    const Packed& weights = task_.product.weights;
    const SharedAddress to = stage_start(task_, base_, stage) + 2 * warp_ * task_.tile_bytes;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      copy_before_arrival(to + i * task_.tile_bytes, weights_ + static_cast<uint32_t>(i * second_tile_),
                          weights.unit_stride, stage.filled(), policy_);
    }
    weights_ += weights.unit_stride;
  }

  __device__ void fetch_sums(SharedAddress start) {
#pragma unroll
    for (int i = 0; i < kSumsCopies; ++i) {
      if (sums_[i] == kNone) break;
      const SharedAddress to = start + (thread() + i * kFetchers) * 16;
      const uint4* from = task_.input_sums.data + sums_[i]++;
      copy_async(to, from);
      if (task_.product.weights.layout.has_short_runs())
        copy_async(to + task_.tokens * 16, from + task_.input_sums.part_stride);
    }
  }

  // Of the tokens that this warp copied, which are four of each sixteen.
  __device__ void sum_inputs(Cursor& stage) const {
    const ScaledLayout& layout = task_.product.weights.layout;
    const ScaledInput input{stage_start(task_, base_, stage) + kWarps * task_.tile_bytes, Multiplier::kMost};
    const auto token = [&](int row) { return (row / 4 * kTiles + 4 * warp_ + row % 4) & (Multiplier::kMost - 1); };
    const SharedAddress own = chunk_of_two_units(input.start, token(thread() % 8), thread() / 8 % 4);
    const int place = token(thread() / 4 % 8) * 16 + thread() % 4 * 4;
    wait_for_copies<1>();
    __syncwarp();
    static_assert(!kSums || Multiplier::kMost <= 2 * kTiles);
    InputSums sums;
    sums.take_unit(layout, [&](int quarter) { return (own ^ quarter % 2 * 64) + quarter / 2 * 8 * kLineBytes; });
    store_shared(input.sums(0) + place, sums.operand(0));
    if (layout.has_short_runs()) store_shared(input.sums(1) + place, sums.operand(1));
    publish_input();
    arrive_at(stage.filled());
    stage.advance(task_.stages);
  }

  [[nodiscard]] __device__ const Bf16* normed(int row, int stream) const {
    return task_.normed.row(row) + stream * task_.product.out.columns;
  }

  __device__ void fetch_normed(const Job& job) {
    const int column = job.first_tile * (kTileRows / kMixStreams) + chunk() * 8;
#pragma unroll 1
    for (int first = 0; first < job.count; first += kMixTokens) {
      stage_.wait_until_emptied();
      SharedAddress to = stage_start(task_, base_, stage_) + (thread() ^ own() % 8) * 16;
#pragma unroll 1
      for (int token = first + own(); token < min(first + kMixTokens, job.count);
           token += kTiles, to += kFetchers * 16) {
#pragma unroll
        for (int stream = 0; stream < kMixStreams; ++stream) {
          if (chunk() >= kJobTiles / 2) break;
          copy_async(to + stream * kMixTokens * kLineBytes, normed(job.rows[token], stream) + column,
                     column < task_.product.out.columns);
        }
      }
      arrive_after_copies(stage_.filled());
      stage_.advance(task_.stages);
    }
  }

  const Task& task_;
  SharedAddress base_;
  Cursor stage_;
  Cursor job_;
  const std::byte* weights_ = nullptr;  // this thread's tile's next unit
  const uint4* input_ = nullptr;        // its chunk of the next unit in row 0
  int inputs_[kCopies];                 // chunks from there to its tokens
  int warp_ = uniform(thread() / 32);
  int second_tile_ = 0;  // bytes from this warp's first
  uint64_t policy_ = cache_policy(task_.read_once);
  int tokens_ = 0;         // from its first on
  int sums_[kSumsCopies];  // the places of its tokens' sums in the next unit, or kNone
};

}  // namespace lockstep::cuda::piped
