// The round's bookkeeping: a thread for each segment.
#include "backends/cuda/launch.cuh"
#include "backends/cuda/ops/ops.h"
#include "ops/chain_rule.h"

namespace lockstep::cuda {
namespace {

struct Accept : Kernel {
  static constexpr int kThreads = 32;
  Batch batch;
  const Drawn* drawn;
  Chain chain;

  [[nodiscard]] Footprint footprint() const {
    return {.writes = {{batch.rows, static_cast<size_t>(batch.row_count)},
                       batch.segments,
                       chain.batch.rows,
                       chain.batch.segments,
                       chain.draws,
                       chain.source_rows,
                       chain.results}};
  }

  __device__ void run(Turn turn) const {
    turn.wait();
    const int index = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
    if (index < batch.segment_count) accept_segment(batch, drawn, chain, index);
  }
};

struct Extend : Kernel {
  static constexpr int kThreads = 32;
  const Drawn* drawn;
  Chain chain;

  [[nodiscard]] Footprint footprint() const {
    return {.writes = {chain.batch.rows, chain.batch.segments, chain.draws, chain.results}};
  }

  __device__ void run(Turn turn) const {
    turn.wait();
    const int index = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
    if (index < chain.batch.segment_count) extend_segment(drawn, chain, index);
  }
};

}  // namespace

void run(Context& context, const op::Accept& call) {
  const auto& [batch, drawn, chain] = call;
  launch(context, Accept{{}, batch, drawn, chain}, ceil_div(batch.segment_count, Accept::kThreads));
}

void run(Context& context, const op::Extend& call) {
  const auto& [drawn, chain] = call;
  launch(context, Extend{{}, drawn, chain}, ceil_div(chain.batch.segment_count, Extend::kThreads));
}

}  // namespace lockstep::cuda
