// EXL3's product for groups of up to eight tokens. Decoding limits it, so the work is dealt out evenly in advance, and
// no warp waits for another: each streams its own weights, and reads the inputs from global memory.
#include "backends/cuda/matmul/weight_ring.cuh"
#include "backends/cuda/trellis/trellis_decode.cuh"
#include "backends/cuda/trellis/turn.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kRunTiles = kTurnedValues / kTileRows;

// An item is a row of tiles for one group, or with slices apart one slice of that.
struct Items {
  int first;
  int count;

  // The first `count % parts` have one more.
  [[nodiscard]] __device__ Items share(int part, int parts) const {
    const int least = count / parts;
    const int fuller = count - least * parts;
    return {first + part * least + min(part, fuller), least + (part < fuller ? 1 : 0)};
  }
};

// A warp's work on items that follow each other in one part of one bank.
class Stretch {
 public:
  static constexpr int kStages = 2;
  static constexpr int kRingBytes = 4096;

  // It takes as many of `items` as it can, and starts to fetch their weights.
  __device__ Stretch(const TrellisTask& task, Items items, WeightRing& ring) : task_(task), ring_(ring) {
    const int apart = task.slices_apart;
    const int tiles = kRunTiles * task.all_runs();
    const int index = items.first / (tiles * apart);
    const int within = items.first - index * tiles * apart;
    const int tile = small_quotient(within, apart);
    const int slice = within - tile * apart;
    const Group group = task.group_at(index, kFewTrellisTokens);
    const std::byte* bank = task.bank_of(group.expert);
    const TrellisPlace place(bank, tile / kRunTiles);
    const int row = task.row_of(group, min(thread_in_warp() / 4, group.count - 1));
    const int own_tile = place.run * kRunTiles + tile % kRunTiles;
    count_ = uniform(min(items.count, (kRunTiles * place.slot.runs() - own_tile) * apart - slice));
    form_ = uniform_form(place.slot.form);
    const int unit_bytes = 32 * form_.tile_words();
    four_bytes_ = uniform(unit_bytes / 2);
    stage_units_ = uniform(small_quotient(kRingBytes / kStages, unit_bytes));

    const int slice_units = task.product.weights.slice_units;
    const int more_tiles = small_quotient(slice + count_, apart);
    slice_ = uniform(slice);
    units_ = uniform(more_tiles * task.input_runs() + (count_ - more_tiles * apart) * slice_units);
    const int64_t offset = bank - task.product.weights.data + place.slot.offset +
                           int64_t{own_tile * task.input_runs() + slice * slice_units} * unit_bytes;
    ring.restart({task.product.weights.data + uniform_offset(offset), 1, units_ * unit_bytes, 0},
                 stage_units_ * unit_bytes);

    input_ = task.first_turned(place.part, row) + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = thread_in_warp() % 4 * 2 + i;
      const int own = __shfl_sync(kWholeWarp, row, 4 * token);
      outputs_[i] = token < group.count ? (own * tiles + tile) * kTileRows + thread_in_warp() / 4 : kNone;
    }
    slice_stride_ = uniform(apart > 1 ? task.rows() * tiles * kTileRows : 0);
  }

  [[nodiscard]] __device__ int count() const { return count_; }

  __device__ __forceinline__ void run() {
    TileDecoder::with_kind(form_, [&]<bool AddsBytes, Reach R>() LOCKSTEP_INLINED { run<AddsBytes, R>(); });
  }

 private:
  // The B operands of four tiles.
  struct Inputs {
    uint4 at[2];

    __device__ static Inputs load(const uint4* own) { return {{load_in_order(own), load_in_order(own + 4)}}; }
  };

  template <bool AddsBytes, Reach R>
  __device__ __forceinline__ static void add_four(float (&sums)[4], const TileDecoder& decoder, SharedAddress tiles,
                                                  const Inputs& inputs) {
    uint32_t weights[4][4];
    decoder.decode<AddsBytes, R>(tiles, weights);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      multiply_add_halves(sums, weights[2 * i], inputs.at[i].x, inputs.at[i].y);
      multiply_add_halves(sums, weights[2 * i + 1], inputs.at[i].z, inputs.at[i].w);
    }
  }

  template <bool AddsBytes, Reach R>
  __device__ __forceinline__ void run() {
    const Packed& weights = task_.product.weights;
    const TileDecoder decoder(form_);
    const int input_runs = uniform(task_.input_runs());
    float* tile_sums = task_.sums;
    SharedAddress unit = 0;
    int staged = 0;
    float total[4] = {};
#pragma unroll 1
    while (units_ > 0) {
      uint32_t next = input_ + 16 * slice_ * weights.slice_units;
      Inputs early = Inputs::load(task_.turned + next);
      float sums[4] = {};
      int left = min(weights.slice_units, input_runs - slice_ * weights.slice_units);
#pragma unroll 1
      do {
        if (staged == 0) {
          unit = ring_.front();
          staged = min(stage_units_, units_);
        }
        int count = min(left, staged);
        left -= count;
        staged -= count;
        units_ -= count;
#pragma unroll 1
        do {
          compute_now(next);
          const uint4* from = task_.turned + next;
          const Inputs late = Inputs::load(from + 8);
          add_four<AddsBytes, R>(sums, decoder, unit, early);
          unit += four_bytes_;
          early = Inputs::load(from + 16);
          add_four<AddsBytes, R>(sums, decoder, unit, late);
          unit += four_bytes_;
          next += 16;
        } while (--count > 0);
        if (staged == 0) ring_.pop();
      } while (left > 0);
#pragma unroll
      for (int i = 0; i < 4; ++i) total[i] += sums[i];
      const bool ends_tile = slice_ + 1 == weights.slices;
      if (ends_tile || slice_stride_ != 0) store(tile_sums + slice_ * slice_stride_, total);
      slice_ = ends_tile ? 0 : slice_ + 1;
      tile_sums += ends_tile ? kTileRows : 0;
    }
  }

  // Leaves zeros.
  __device__ __forceinline__ void store(float* sums, float (&total)[4]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (outputs_[i] != kNone) {
        sums[outputs_[i]] = total[i];
        (sums + outputs_[i])[8] = total[2 + i];
      }
      total[i] = total[2 + i] = 0;
    }
  }

  const TrellisTask& task_;
  WeightRing& ring_;
  TrellisForm form_;
  int count_;
  int four_bytes_;  // of four tiles
  int stage_units_;
  int units_;  // that are left
  int slice_;
  uint32_t input_;
  int outputs_[2];    // of the first tile, for the thread's tokens; or kNone
  int slice_stride_;  // 0 unless they are apart
};

struct FewTokens : Kernel {
  static constexpr int kWarps = 16;
  static constexpr int kHopperWarps = 24;
#if __CUDA_ARCH__ == 900
  static constexpr int kThreads = 32 * (kHopperWarps + 4);  // which leaves registers for the kernels on both sides
#else
  static constexpr int kThreads = 32 * kWarps;  // with fewer registers it would spill
#endif
  static constexpr int kRingOffset = 512;
  static constexpr int kMaxSharedBytes = kRingOffset + kHopperWarps * Stretch::kRingBytes;
  TrellisTasks tasks;

  [[nodiscard]] Footprint footprint() const {
    const TrellisGroups& groups = tasks.at[0].groups;
    return {.early_reads = {groups.list, groups.pairs, groups.used, tasks.at[0].product.weights.bank_offsets},
            .writes = {tasks.at[0].sums, tasks.at[1].sums}};
  }

  __device__ static int items_of(const TrellisTask& task) {
    const int groups = task.is_grouped() ? *task.groups.used : ceil_div(task.product.in.count, kFewTrellisTokens);
    return groups * task.all_runs() * kRunTiles * task.slices_apart;
  }

  __device__ __forceinline__ void run(Turn turn) const {
    const SharedAddress base = shared_base();
    const int warp = uniform(warp_index());
    WeightRing ring(base + kRingOffset + warp * Stretch::kRingBytes, base + warp * Stretch::kStages * kBarrierBytes,
                    Stretch::kStages, 0, true);
    // Each block has a share of both tasks, since an item of one may take longer than an item of the other.
    const auto block = static_cast<int>(blockIdx.x);
    const auto blocks = static_cast<int>(gridDim.x);
    const Items first = Items{0, items_of(tasks.at[0])}.share(block, blocks);
    const Items second = Items{0, items_of(tasks.at[1])}.share(blocks - 1 - block, blocks);
    const int first_end = uniform(first.first + first.count);
    const int to_second = uniform(second.first - first_end);
    Items own = Items{first.first, first.count + second.count}.share(warp, static_cast<int>(blockDim.x / 32));
    own = {uniform(own.first), uniform(own.count)};
    if (own.count == 0) return turn.wait();
#pragma unroll 1
    for (bool waits = true; own.count > 0; waits = false) {
      const bool is_second = own.first >= first_end;
      const Items items =
          is_second ? Items{own.first + to_second, own.count} : Items{own.first, min(own.count, first_end - own.first)};
      Stretch stretch(tasks.at[is_second ? 1 : 0], items, ring);
      own = {own.first + stretch.count(), own.count - stretch.count()};
      compute_now(turn.stamp);  // or the wait's address is held through the loop
      if (waits) turn.wait();
      stretch.run();
    }
  }
};

}  // namespace

void multiply_few_tokens(Context& context, const TrellisTasks& tasks) {
  launch(context, FewTokens{{}, tasks}, context.multiprocessors(),
         std::max(FewTokens::kMaxSharedBytes, context.alone_bytes()),
         32 * (context.hopper() ? FewTokens::kHopperWarps : FewTokens::kWarps));
}

}  // namespace lockstep::cuda
