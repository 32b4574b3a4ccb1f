// The piped product of up to 64 tokens, whose blocks take one job of one slice each. A warp takes one tile, and its own
// instructions limit it. So it gains most from having others fetch for it.
#include "backends/cuda/matmul/piped.h"
#include "backends/cuda/matmul/piped_kernel.cuh"
#include "backends/cuda/matmul/piped_output.cuh"

namespace lockstep::cuda {
namespace piped {
namespace {

constexpr int kShortTokens = 64;

template <Format F, Form How>
class ShortTile {
 public:
  static constexpr Format kFormat = F;
  static constexpr Form kForm = How;
  static constexpr bool kIsShort = true;
  static constexpr int kJobTiles = kWarps;
  static constexpr int kMost = kShortTokens;

  __device__ ShortTile(const Task& task, SharedAddress base)
      : task_(task), base_(base), stage_(base + offsetof(Shared, stage_barriers)) {}

  __device__ __forceinline__ void run(Turn turn) {
    turn.wait();
    Cursor(base_ + offsetof(Shared, job_barriers)).wait_until_filled();
    const Job& job = dynamic_shared<Shared>()->jobs[0];
    const int count = uniform(job.count);
    count <= 16 ? multiply<16>(job, count) : count <= 32 ? multiply<32>(job, count) : multiply<kMost>(job, count);
  }

 private:
  // The next steps are unpacked while the tensor cores work on the last: a unit's, or half of those if registers are
  // short. The assembler keeps both in different registers only if they are different variables.
  template <int Tokens>
  __device__ __forceinline__ void multiply(const Job& job, int count) {
    const UnitAddress own = UnitAddress::offsets<F>().plus(uniform(warp_index()) * tile_bytes(F));
    WideSums<Tokens> sums{};
    SharedAddress emptied = 0;
    const auto add_steps = [&]<int First, int End>() LOCKSTEP_INLINED {
      const SharedAddress stage = stage_start(task_, base_, stage_);
      if constexpr (First == 0) {
        stage_.wait_until_filled();
        publish_input();
      }
      Fragments fragments = unpack_unit<F, First, End>(own.plus(stage));
      await_unit<Tokens>(sums);
      start_steps<Tokens, End - First, 1, true>(sums, fragments.at, stage + kWarps * tile_bytes(F), First);
      if (First == 0 && emptied != 0) arrive_as_warp(emptied);
      if constexpr (End == 4) {
        emptied = stage_.emptied();
        stage_.advance(task_.stages);
      }
    };
    int left = uniform(job.units);
#pragma unroll 1
    do {
      if constexpr (Tokens == kMost) {
        add_steps.template operator()<0, 2>();
        add_steps.template operator()<2, 4>();
      } else {
        add_steps.template operator()<0, 4>();
        if (--left == 0) break;
        add_steps.template operator()<0, 4>();
      }
    } while (--left > 0);
    await_unit<Tokens>(sums);
    if constexpr (How == Form::kMix) {
      arrive_as_warp(emptied);
      mix_tile(task_, base_, stage_, sums, job, count);
    } else {
      store_tile(task_.product.out, sums, job, count);
    }
  }

  const Task& task_;
  SharedAddress base_;
  Cursor stage_;
};

template <Format F, Form How = Form::kWhole>
bool launch_short(Context& context, Task task, int jobs) {
  task.tile_bytes = tile_bytes(F);
  return launch_short_kernel<ShortTile<F, How>>(context, task, task.tokens * kLineBytes, jobs);
}

}  // namespace
}  // namespace piped

bool multiply_short(Context& context, const Product& product, RowsView normed, int tokens, int slices_apart) {
  const Packed& weights = product.weights;
  if (tokens > piped::kShortTokens || weights.slices > slices_apart || !suits_piped(product)) return false;
  if (!normed.empty() && !suits_piped_mix(product, normed)) return false;
  if (weights.has_group_scales()) tokens = std::min(tokens, piped::kShortScaledTokens);
  piped::Task task{.product = product,
                   .normed = normed,
                   .tokens = tokens,
                   .token_blocks = ceil_div(product.in.count, tokens),
                   .row_blocks = ceil_div(weights.tiles, piped::kWarps),
                   .slices_apart = slices_apart};
  task.neighbours = task.token_blocks;
  const int jobs = task.token_blocks * task.row_blocks * weights.banks * slices_apart;
  // Unpacking twice pays only while it fills multiprocessors.
  if (weights.has_group_scales() && task.token_blocks > 1 && jobs > 3 * context.multiprocessors()) return false;
  const auto launch_jobs = weights.has_group_scales()         ? piped::launch_short_scaled
                           : !normed.empty()                  ? piped::launch_short<Format::kBf16, piped::Form::kMix>
                           : weights.format == Format::kNvfp4 ? piped::launch_short<Format::kNvfp4>
                           : weights.format == Format::kMxfp8 ? piped::launch_short<Format::kMxfp8>
                                                              : piped::launch_short<Format::kBf16>;
  return launch_jobs(context, task, jobs);
}

}  // namespace lockstep::cuda
