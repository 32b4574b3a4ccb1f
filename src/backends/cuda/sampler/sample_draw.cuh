// The sampled draws of one block. Every thread of the block makes every call here.
//
// A narrow draw sorts its ranks and follows the rule, a thread to a rank. A wide one ranks nothing: it races the whole
// row, then asks only whether top_p keeps the winner. Scores are always the rule's own float64 values; fp32 only
// chooses which ones need not be worked out.
#pragma once

#include "backends/cuda/sampler/sample_ranks.cuh"

namespace lockstep::cuda::sampler {

struct Racer {
  double score = -HUGE_VAL;
  RankKey key = 0;  // 0: nobody
};

// `across(value)` gives the largest value of the threads that take part.
template <typename Across>
__device__ Racer best_racer(Racer own, Across across) {
  const double score = across(own.score);
  return {score, across(own.score == score ? own.key : RankKey{0})};
}

class SampledDraw {
 public:
  __device__ SampledDraw(const RowRanks& ranks, const SamplingSettings& settings, int position, float lead)
      : ranks_(ranks),
        settings_(settings),
        position_(position_key(settings.seed, position)),
        temperature_(temperature_of(settings)),
        lead_x_(lead / temperature_),
        least_x_(min_p_line(settings, lead_x_)),
        lead_(lead),
        scale_(weight_scale(settings)) {}

  // Both return 0 if min_p keeps nothing.
  [[nodiscard]] __device__ RankKey narrow() const {
    DrawShared& shared = ranks_.shared();
    const int count = ranks_.sort_best(settings_.top_k);
    const int rank = thread_index();
    bool kept = rank < count;
    const RankKey key = kept ? shared.keys[rank] : 0;
    if (cuts_by_top_p(settings_)) {
      if (kept) shared.weights[rank] = weight_of(logit_of(key));
      __syncthreads();
      if (kept) {
        shared.shares[rank] =
            shared.weights[rank] / pairwise_sum(count, [&](int first, int) { return shared.weights + first; });
      }
      __syncthreads();
      double before = 0;
      for (int earlier = 0; kept && earlier < rank; ++earlier) {
        before += shared.shares[earlier];
        kept = before < settings_.top_p;
      }
    }
    return best_in_block(kept ? racer(key) : Racer{});
  }

  // `row_weight` is the scan's fp32 sum over the whole row.
  [[nodiscard]] __device__ RankKey wide(const float* tile_costs, double row_weight) const {
    const bool whole = keeps_whole_row(settings_, ranks_.reader().columns());
    const RankKey last =
        whole ? kLowestKey : ranks_.raised_floor(kLowestKey, kNoCeiling, settings_.top_k, settings_.top_k);
    bool settled = !cuts_by_top_p(settings_);
    bool precise = !(scale_ >= kLeastWeightScale);
    double total = whole && !precise ? row_weight : 0;
    // A winner that top_p cuts takes all later ranks with it, and the race is run again without them.
    for (RankKey floor = last;;) {
      const RankKey winner = race(tile_costs, floor);
      if (settled || winner == 0) return winner;
      if (total == 0) total = weight_from(last, precise);
      const double share = weight_from(winner + 1, precise) / total;
      const double error = precise ? kDoubleShareError : kFloatShareError;
      if (share < settings_.top_p * (1 - error)) return winner;
      if (share >= settings_.top_p * (1 + error)) {
        floor = winner + 1;
      } else if (!precise) {
        precise = true;
        total = 0;
      } else {
        floor = last_kept_by_rule(last);
        settled = true;
      }
    }
  }

 private:
  // Four float64 sums of at most 2^20 terms: the rule's two and ours.
  static constexpr double kDoubleShareError = 0x1p-30;

  [[nodiscard]] __device__ double weight_of(float logit) const { return portable_exp(logit / temperature_ - lead_x_); }

  [[nodiscard]] __device__ Racer racer(RankKey key) const {
    const double x = logit_of(key) / temperature_;
    if (x < least_x_) return {};
    return {x + noise_of(token_key(position_, ranks_.reader().token_at(column_of(key)))), key};
  }

  [[nodiscard]] __device__ RankKey best_in_block(Racer own) const {
    return best_racer(own, [&](auto value) { return across_block(ranks_.shared(), value, Larger{}); }).key;
  }

  [[nodiscard]] __device__ double weight_from(RankKey floor, bool precise) const {
    double sum = 0;
    ranks_.for_keys_from(floor, [&](RankKey, float logit) {
      sum += precise ? weight_of(logit) : static_cast<double>(hardware_exp2((logit - lead_) * scale_));
    });
    return across_block(ranks_.shared(), sum, Plus{});
  }

  // The winner among the keys from `floor` up. Each warp takes its tiles, and a tile's columns, cheapest first, until
  // the cost of the rest shows that they lose to its best so far.
  [[nodiscard]] __device__ RankKey race(const float* tile_costs, RankKey floor) const {
    constexpr float kLeastNoiseBits = -5.3F;  // so the first rank scores at least this
    constexpr float kOut = HUGE_VALF;
    const RowReader& reader = ranks_.reader();
    const bool bounded = scale_ >= kLeastWeightScale && fabs(lead_x_) < kFineScoreLimit;
    const auto widest_gap = static_cast<float>((lead_x_ - least_x_) * lockstep::kLog2E + 0.01);
    const auto cost_of = [&](float doubt, float logit, int column) {
      if (rank_key(logit, column) < floor) return kOut;
      const float gap = (lead_ - logit) * scale_;
      return !bounded ? 0.0F : gap > widest_gap ? kOut : race_cost(doubt, gap);
    };
    const auto limit_for = [](float bits) {
      return 0x1.1p32F * hardware_exp2(-bits);
    };  // 6% of slack for fp32's rounding
    Racer best;
    float limit = limit_for(kLeastNoiseBits);
    for (int base = warp_index(); base < reader.tiles(); base += kDrawThreads) {
      const int own_tile = base + thread_in_warp() * kDrawWarps;
      float tile_cost = own_tile < reader.tiles()
                            ? cost_of(tile_costs[own_tile], ranks_.tile_lead(own_tile), own_tile * kTileColumns)
                            : kOut;
      for (float cheapest; (cheapest = across_warp(tile_cost, Smaller{})) <= limit;) {
        const int holder = __ffs(static_cast<int>(__ballot_sync(kWholeWarp, tile_cost == cheapest))) - 1;
        if (thread_in_warp() == holder) tile_cost = kOut;
        const int tile = base + holder * kDrawWarps;
        Eight values = RowReader::widen(reader.fetch(tile));
        reader.adjust(tile, values);
        Eight costs = reader.doubts(tile, position_).mapped([&](float doubt, int i) {
          return cost_of(doubt, values.at[i], first_column(tile) + i);
        });
        for (float cost; __ballot_sync(kWholeWarp, (cost = costs.joined(Smaller{})) <= limit) != 0;) {
          int chosen = 0;
#pragma unroll
          for (int i = 1; i < kThreadColumns; ++i) chosen = costs.at[i] == cost ? i : chosen;
          costs = costs.mapped([&](float other, int i) { return i == chosen ? kOut : other; });
          Racer own = cost <= limit ? racer(rank_key(values.pick(chosen), first_column(tile) + chosen)) : Racer{};
          if (own.score < best.score || (own.score == best.score && own.key < best.key)) own = best;
          best = best_racer(own, [](auto value) { return across_warp(value, Larger{}); });
          if (bounded) limit = fminf(limit, limit_for(static_cast<float>((best.score - lead_x_) * lockstep::kLog2E)));
        }
      }
    }
    return best_in_block(best);
  }

  // The last key that top_p keeps, by the rule's own sums. The ranks down to `last` pass through shared memory, a
  // block's worth at a time. This is slow, and is needed only where a rank's edge is within 10^-9 of top_p.
  [[nodiscard]] __device__ RankKey last_kept_by_rule(RankKey last) const {
    DrawShared& shared = ranks_.shared();
    int count = 0;
    ranks_.for_keys_from(last, [&](RankKey, float) { ++count; });
    count = across_block(shared, count, Plus{});
    int first_held = 0;
    int held = 0;
    const auto weights = [&](int first, int wanted) {
      if (first < first_held || first + wanted > first_held + held) {
        const RankKey ceiling = first == 0 ? kNoCeiling : shared.keys[first - first_held - 1];
        held = ranks_.sort_best(kDrawThreads, ceiling);
        first_held = first;
        if (thread_index() < held) {
          shared.weights[thread_index()] = weight_of(logit_of(shared.keys[thread_index()]));
        }
        __syncthreads();
      }
      return shared.weights + (first - first_held);
    };
    // That is mostly where a few tied tokens hold all the weight. A sum never falls when a term rises, so if it is the
    // same with the later ranks at zero and at an earlier rank's weight, they need not be found.
    const double* best = weights(0, 1);
    const double tail_bound = 2 * best[Larger{}(held - kPairwiseLeaf, 0)] + DBL_MIN;  // exp may err either way
    double sum = 0;
    for (int attempt = 0; attempt < 3; ++attempt) {
      __syncthreads();
      shared.shares[thread_index()] = attempt == 0 ? 0 : tail_bound;
      __syncthreads();
      const double lower = sum;
      sum = pairwise_sum(count, [&](int first, int wanted) {
        return attempt < 2 && first + wanted > held ? shared.shares : weights(first, wanted);
      });
      if (sum == lower) break;
    }
    double total = 0;
    for (int rank = 0; rank < count; ++rank) {
      total += *weights(rank, 1) / sum;
      if (total >= settings_.top_p) return shared.keys[rank - first_held];
    }
    return last;
  }

  const RowRanks& ranks_;
  const SamplingSettings& settings_;
  uint64_t position_;
  double temperature_;
  double lead_x_;
  double least_x_;
  float lead_;
  float scale_;
};

}  // namespace lockstep::cuda::sampler
