// The keyed sampler in two launches, whatever the settings.
//
// SampleScan reads the logits once, a warp to a span of 1,024 columns, and is limited by memory. SampleDraw, a block
// to a row, reads the scan's summaries and then the few tiles that matter, and is limited by latency.
//
// A row's log-sum-exp adds a thread's columns, then the warp, then the spans, in an order that the width alone fixes.
#include "backends/cuda/launch.cuh"
#include "backends/cuda/ops/ops.h"
#include "backends/cuda/sampler/sample_draw.cuh"
#include "backends/cuda/sampler/sample_rescore.cuh"

namespace lockstep::cuda {
namespace sampler {
namespace {

// The sum of 2^((logit - lead) * scale) over a span.
__device__ float span_weight(const Eight (&tiles)[kSpanTiles], float lead, float scale) {
  float sum = 0;
#pragma unroll
  for (const Eight& tile : tiles) {
    sum += tile.mapped([&](float logit, int) { return hardware_exp2((logit - lead) * scale); }).joined(Plus{});
  }
  return across_warp(sum, Plus{});
}

// Fills in each tile's largest logit, and returns the span's.
__device__ float span_lead(const Eight (&tiles)[kSpanTiles], float (&leads)[kSpanTiles]) {
  float lead = -FLT_MAX;
#pragma unroll
  for (int tile = 0; tile < kSpanTiles; ++tile) {
    leads[tile] = across_warp(tiles[tile].joined(Larger{}), Larger{});
    lead = fmaxf(lead, leads[tile]);
  }
  return lead;
}

__device__ void store_span(float* to, const float (&values)[kSpanTiles]) {
  if (thread_in_warp() == 0) *reinterpret_cast<float4*>(to) = {values[0], values[1], values[2], values[3]};
}

}  // namespace
}  // namespace sampler

namespace {

struct SampleScan : Kernel {
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerMultiprocessor = 4;
  static constexpr int kSpans = kThreads / 32;
  Sampling sampling;
  RowsView logits;
  sampler::Summaries summaries;

  [[nodiscard]] Footprint footprint() const {
    return {.writes = {summaries.own_tile_leads, summaries.tile_leads, summaries.tile_costs, summaries.span_sums}};
  }

  __device__ void run(Turn turn) const {
    using namespace sampler;
    turn.wait();
    const auto row = static_cast<int>(blockIdx.y);
    const int span = static_cast<int>(blockIdx.x) * kSpans + warp_index();
    const Draw draw = sampling.draws[row];
    if (span >= summaries.spans || draw.segment == kNone) return;
    const SamplingSettings settings = sampling.rules[draw.segment].settings;
    const RowReader reader(sampling, logits, row, draw);
    const int first_tile = span * kSpanTiles;
    const size_t index = static_cast<size_t>(row) * summaries.spans + span;

    uint4 packed[kSpanTiles];
    Eight tiles[kSpanTiles];
    float leads[kSpanTiles];
#pragma unroll
    for (int tile = 0; tile < kSpanTiles; ++tile) packed[tile] = reader.fetch(first_tile + tile);
#pragma unroll
    for (int tile = 0; tile < kSpanTiles; ++tile) tiles[tile] = RowReader::widen(packed[tile]);
    SpanSums sums{};
    sums.lead = sums.own_lead = span_lead(tiles, leads);
    sums.own_weight = span_weight(tiles, sums.own_lead, cuda::kLog2E);
    store_span(summaries.own_tile_leads + index * kSpanTiles, leads);

    if (draw.forced == kNone && reader.adjusts()) {
#pragma unroll
      for (int tile = 0; tile < kSpanTiles; ++tile) reader.adjust(first_tile + tile, tiles[tile]);
      sums.lead = span_lead(tiles, leads);
    }
    store_span(summaries.tile_leads + index * kSpanTiles, leads);

    if (draw.forced == kNone && draws_wide(settings)) {
      const float scale = weight_scale(settings);
      const uint64_t position = position_key(settings.seed, draw.position);
      sums.weight = span_weight(tiles, sums.lead, scale);
      float costs[kSpanTiles];
#pragma unroll
      for (int tile = 0; tile < kSpanTiles; ++tile) {
        const Eight column_costs = reader.doubts(first_tile + tile, position).mapped([&](float doubt, int i) {
          return race_cost(doubt, (leads[tile] - tiles[tile].at[i]) * scale);
        });
        costs[tile] = across_warp(column_costs.joined(Smaller{}), Smaller{});
      }
      store_span(summaries.tile_costs + index * kSpanTiles, costs);
    }
    if (thread_in_warp() == 0) summaries.span_sums[index] = sums;
  }
};

struct SampleDraw : Kernel {
  static constexpr int kThreads = sampler::kDrawThreads;
  Sampling sampling;
  RowsView logits;
  sampler::Summaries summaries;

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {sampling.draws, sampling.rules}, .writes = {sampling.drawn, sampling.top}};
  }

  __device__ void run(Turn turn) const {
    using namespace sampler;
    __shared__ DrawShared shared;
    const auto row = static_cast<int>(blockIdx.x);
    const Draw draw = sampling.draws[row];
    if (draw.segment == kNone) return turn.wait();
    const SamplingSettings settings = sampling.rules[draw.segment].settings;
    if (thread_index() == 0) {
      shared.reader = RowReader(sampling, logits, row, draw);
      shared.own_reader = shared.reader.unadjusted();
    }
    __syncthreads();
    const RowReader& reader = shared.reader;
    turn.wait();

    const size_t first_tile = static_cast<size_t>(row) * summaries.spans * kSpanTiles;
    const RowRanks ranks(reader, summaries.tile_leads + first_tile, shared);
    const RankKey best_tile = ranks.best_tile_key();
    const float lead = logit_of(best_tile);
    const RowRanks own_ranks(shared.own_reader, summaries.own_tile_leads + first_tile, shared);
    const float own_lead = reader.adjusts() ? logit_of(own_ranks.best_tile_key()) : lead;
    const float own_weight = row_weight(shared, row, [&](const SpanSums& span) {
      return span.own_weight * hardware_exp2((span.own_lead - own_lead) * cuda::kLog2E);
    });
    const bool broken = !(own_weight > 0);
    const auto scored = [&](int column) {
      return Drawn{reader.token_at(column), (reader.own_logit(column) - own_lead) - logf(own_weight)};
    };

    if (sampling.top != nullptr && draw.top_logprobs > 0) {
      const int wanted = Smaller{}(draw.top_logprobs, kMaxTopLogprobs);
      const int found = broken ? 0 : own_ranks.sort_best(wanted);
      const int rank = thread_index();
      if (rank < wanted) {
        sampling.top[row * kMaxTopLogprobs + rank] =
            rank < found ? scored(column_of(shared.keys[rank])) : Drawn{kNone, -HUGE_VALF};
      }
    }

    int column = kNone;
    if (draw.forced != kNone) {
      column = find_column(shared, draw.forced);
    } else if (!broken && best_tile >= kLowestKey) {
      RankKey winner = 0;
      if (!is_greedy(settings)) {
        const SampledDraw sampled(ranks, settings, draw.position, lead);
        if (draws_wide(settings)) {
          const float scale = weight_scale(settings);
          const float weight = row_weight(shared, row, [&](const SpanSums& span) {
            return span.weight * hardware_exp2((span.lead - lead) * scale);
          });
          winner = sampled.wide(summaries.tile_costs + first_tile, weight);
        } else {
          winner = sampled.narrow();
        }
      }
      if (warp_index() != 0) return;
      column = column_of(winner != 0 ? winner : ranks.best_in_tile(column_of(best_tile) / kTileColumns));
    }
    if (thread_index() == 0) sampling.drawn[row] = broken || column == kNone ? Drawn{kNone, 0} : scored(column);
  }

  template <typename Weigh>
  __device__ float row_weight(sampler::DrawShared& shared, int row, Weigh weigh) const {
    float sum = 0;
    for (int span = thread_index(); span < summaries.spans; span += kThreads) {
      sum += weigh(summaries.span_sums[static_cast<size_t>(row) * summaries.spans + span]);
    }
    return sampler::across_block(shared, sum, sampler::Plus{});
  }

  __device__ int find_column(sampler::DrawShared& shared, Token token) const {
    int found = token;
    if (sampling.column_tokens != nullptr) {
      found = logits.width;
      for (int column = logits.width - 1 - thread_index(); column >= 0; column -= kThreads) {
        if (sampling.column_tokens[column] == token) found = column;
      }
      found = sampler::across_block(shared, found, sampler::Smaller{});
    }
    return found >= 0 && found < logits.width ? found : kNone;
  }
};

// Replaces the log-probabilities that the draw left.
struct SampleRescore : Kernel {
  static constexpr int kThreads = sampler::kDrawThreads;
  Sampling sampling;
  RowsView logits;
  sampler::Summaries summaries;

  [[nodiscard]] Footprint footprint() const { return {.writes = {sampling.drawn, sampling.top}}; }

  __device__ void run(Turn turn) const {
    using namespace sampler;
    __shared__ DrawShared shared;
    turn.wait();
    const auto row = static_cast<int>(blockIdx.x);
    const Draw draw = sampling.draws[row];
    if (draw.segment == kNone || draw.forced != kNone) return;
    const LaneRule& rule = sampling.rules[draw.segment];
    const Token token = sampling.drawn[row].token;
    if (rule.logprobs_mode == LogprobsMode::kRaw || token == kNone) return;
    if (thread_index() == 0) shared.reader = RowReader(sampling, logits, row, draw);
    __syncthreads();
    Eight values = RowReader::widen(shared.reader.fetch(token / kTileColumns));
    shared.reader.adjust(token / kTileColumns, values);
    const RankKey drawn = rank_key(
        __shfl_sync(kWholeWarp, values.pick(token % kThreadColumns), token % kTileColumns / kThreadColumns), token);
    const RowRanks ranks(shared.reader, summaries.tile_leads + static_cast<size_t>(row) * summaries.spans * kSpanTiles,
                         shared);
    const KeptRanks kept(ranks, rule, drawn);
    if (thread_index() == 0) sampling.drawn[row] = kept.scored(drawn);
    if (draw.top_logprobs == 0) return;
    const int found = ranks.sort_best(draw.top_logprobs);
    if (const int rank = thread_index(); rank < draw.top_logprobs)
      sampling.top[row * kMaxTopLogprobs + rank] = kept.scored(rank < found ? shared.keys[rank] : 0);
  }
};

}  // namespace

void run(Context& context, const op::Sample& call) {
  const auto& [sampling, logits] = call;
  constexpr int kMostRows = 65535;  // of a grid's second dimension
  if (logits.width > kMaxSampleColumns || logits.count > kMostRows) {
    fail("sample: expected at most {} rows of {} logits, found {} of {}", kMostRows, kMaxSampleColumns, logits.count,
         logits.width);
  }
  if (reinterpret_cast<uintptr_t>(sampling.column_tokens) % sizeof(int4) != 0) {
    fail("sample: expected column_tokens at a multiple of {} bytes", sizeof(int4));
  }
  const int spans = ceil_div(logits.width, sampler::kSpanTiles * sampler::kTileColumns);
  const size_t all_spans = static_cast<size_t>(logits.count) * spans;
  const auto for_each_tile = [&] { return context.scratch<float>(all_spans * sampler::kSpanTiles); };
  const sampler::Summaries summaries{for_each_tile(), for_each_tile(), for_each_tile(),
                                     context.scratch<sampler::SpanSums>(all_spans), spans};
  launch(context, SampleScan{{}, sampling, logits, summaries}, dim3(ceil_div(spans, SampleScan::kSpans), logits.count));
  launch(context, SampleDraw{{}, sampling, logits, summaries}, logits.count);
  if (sampling.rescores) launch(context, SampleRescore{{}, sampling, logits, summaries}, logits.count);
}

}  // namespace lockstep::cuda
