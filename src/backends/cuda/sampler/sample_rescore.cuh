// Log-probabilities of the distribution that a row was drawn from. Every thread of the block makes every call here.
//
// Keys come in no fixed order, so weights are added as integers, whose sum does not depend on it.
#pragma once

#include "backends/cuda/sampler/sample_ranks.cuh"

namespace lockstep::cuda::sampler {

class KeptRanks {
 public:
  // `drawn` is always kept, should these sums put the edge of top_p a hair from where the rule's do.
  __device__ KeptRanks(const RowRanks& ranks, const LaneRule& rule, RankKey drawn)
      : ranks_(ranks),
        lead_(logit_of(ranks.best_tile_key())),
        temperature_(reporting_temperature(rule.settings)),
        scale_(static_cast<float>(lockstep::kLog2E / temperature_)) {
    const SamplingSettings& settings = rule.settings;
    if (reports_cuts(rule)) {
      if (!keeps_whole_row(settings, ranks.reader().columns()))
        floor_ = ranks.raised_floor(kLowestKey, kNoCeiling, settings.top_k, settings.top_k);
      if (cuts_by_top_p(settings)) {
        const double wanted = settings.top_p * weight_from(floor_);
        raise_floor([&](RankKey key) { return weight_from(key) >= wanted; });
      }
      const double line = min_p_line(settings, lead_ / temperature_);
      raise_floor([&](RankKey key) { return logit_of(key - 1) / temperature_ < line; });
      floor_ = floor_ < drawn ? floor_ : drawn;
    }
    log_total_ = static_cast<float>(log(weight_from(floor_) / kWhole));
  }

  [[nodiscard]] __device__ Drawn scored(RankKey key) const {
    if (key < floor_) return {kNone, -HUGE_VALF};
    return {column_of(key), static_cast<float>((double{logit_of(key)} - lead_) / temperature_) - log_total_};
  }

 private:
  static constexpr float kWhole = 0x1p42F;

  [[nodiscard]] __device__ double weight_from(RankKey floor) const {
    uint64_t sum = 0;
    ranks_.for_keys_from(floor, [&](RankKey, float logit) {
      sum += static_cast<uint64_t>(hardware_exp2((logit - lead_) * scale_) * kWhole);
    });
    return static_cast<double>(across_block(ranks_.shared(), sum, Plus{}));
  }

  // To the highest key that `holds`, which all under it do too.
  template <typename Holds>
  __device__ void raise_floor(Holds holds) {
    for (RankKey ceiling = rank_key(lead_, 0) + 1; floor_ + 1 < ceiling;) {
      const RankKey middle = floor_ + (ceiling - floor_) / 2;
      (holds(middle) ? floor_ : ceiling) = middle;
    }
  }

  const RowRanks& ranks_;
  float lead_;
  double temperature_;
  float scale_;
  RankKey floor_ = kLowestKey;
  float log_total_;
};

}  // namespace lockstep::cuda::sampler
