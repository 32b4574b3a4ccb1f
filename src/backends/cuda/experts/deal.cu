#include "backends/cuda/experts/deal.cuh"

namespace lockstep::cuda {
namespace {

template <Output::Kind K, Twin T>
struct DealtExperts : NarrowKernel<T> {
  static constexpr bool kKnowsListEarly = K != Output::Kind::kGated;
  DealtProduct dealt;
  const Touched* list;
  NarrowJob other;

  template <Format F>
  __device__ __forceinline__ void multiply(Turn turn) const {
    const Product& product = dealt.product;
    const NarrowPlan& plan = dealt.plan;
    const SharedAddress base = shared_base();
    const int second_offset = plan.tokens * plan.input_stride;
    NarrowProduct<F, T> narrow(base, product.weights, plan);
    const NarrowInput first(base, F, product.weights, plan);
    [[maybe_unused]] const NarrowInput second(base + second_offset, F, product.weights, plan);
    if (!kKnowsListEarly) turn.wait();
#pragma unroll 1
    for (int i = thread_index(); i < dealt.most; i += static_cast<int>(blockDim.x)) {
      copy_async(base + kNarrowOwnOffset + i * sizeof(Touched), list + i);
    }
    NarrowInput::wait();
    const auto* touched = reinterpret_cast<const Touched*>(dynamic_shared() + kNarrowOwnOffset);
    const Deal deal(touched->count, product.weights.tiles, dealt.blocks, plan.teams, narrow.team());
    if (deal.index == kMostDealtPairs) return kKnowsListEarly ? turn.skip() : void();
    const Touched own = touched[deal.index];
    narrow.take_tiles(deal.part, deal.parts);
    narrow.move_input(deal.is_second ? second_offset : 0);
    const NarrowInput own_input = first.moved(deal.is_second ? second_offset : 0);

    // An expert's first warp in the block copies its tokens. They are asked for before memory is busy with weights.
    const bool copies = narrow.slice() == 0 && (narrow.team() == 0 || deal.part == 0);
    const int pair = own.pair_of(thread_in_warp() % kNarrowTokens);
    int row = small_quotient(max(pair, 0), dealt.pairs_per_row);
    unsigned tokens = copies ? __ballot_sync(kWholeWarp, pair != kNone) % (1U << kNarrowTokens) : 0;
    const auto copy_tokens = [&] {
#pragma unroll 1
      for (; tokens != 0; tokens &= tokens - 1) {
        const int token = __ffs(static_cast<int>(tokens)) - 1;
        own_input.fetch_by_warp(token, product.in.row(__shfl_sync(kWholeWarp, row, token)));
      }
    };
    if (!kKnowsListEarly) copy_tokens();
    narrow.start_expert(uniform(own.expert));
    const auto sink = own.sink<T, K>(product);
    if (kKnowsListEarly) {
      compute_now(row);
      compute_now(tokens);
      turn.wait();
      copy_tokens();
    }
    NarrowInput::wait();
    narrow.run(sink);
  }

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {kKnowsListEarly ? list : nullptr,
                            kKnowsListEarly ? dealt.product.weights.bank_offsets : nullptr},
            .writes = {dealt.product.written(dealt.pairs_per_row), other.product.written()}};
  }

  __device__ __forceinline__ void run(Turn turn) const {
    const int extra = static_cast<int>(blockIdx.x) - dealt.blocks;
    if (extra >= 0) return other.template run<T, K>(turn, extra);
    with_format<T>(dealt.product.weights.format,
                   [&](auto format) LOCKSTEP_INLINED { multiply<decltype(format)::value>(turn); });
  }
};

}  // namespace

DealtProduct::DealtProduct(const Context& context, const Product& of_bank, int most_touched, int grid, int tokens,
                           int per_row)
    : product(of_bank), most(most_touched), blocks(std::max(grid, most_touched)), pairs_per_row(per_row) {
  plan = plan_narrow(context, product.weights,
                     {.tokens = tokens,
                      .own_bytes = most * static_cast<int>(sizeof(Touched)),
                      .block_tiles = ceil_div(most * product.weights.tiles, blocks),
                      .inputs = 2});
}

void multiply_dealt(Context& context, const DealtProduct& dealt, const Touched* list, const NarrowJob& other) {
  const auto launch_kind = [&]<Output::Kind K>() {
    with_twin(twin_for(dealt.product.weights, other.product.weights), [&]<Twin T>() {
      launch(context, DealtExperts<K, T>{{}, dealt, list, other}, dealt.blocks + other.plan.blocks(),
             std::max(dealt.plan.shared_bytes, other.plan.shared_bytes),
             32 * std::max(dealt.plan.warps, other.plan.warps));
    });
  };
  if (dealt.product.out.kind == Output::Kind::kGated) return launch_kind.operator()<Output::Kind::kGated>();
  launch_kind.operator()<Output::Kind::kBf16>();
}

}  // namespace lockstep::cuda
