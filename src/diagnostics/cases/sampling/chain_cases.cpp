// accept and extend. Each lane is scripted: how many of its drafts are right, and what the MTP layer draws next.
#include <cmath>

#include "diagnostics/cases/cases.h"
#include "diagnostics/contract/inputs.h"
#include "ops/chain_rule.h"

namespace lockstep::contract {
namespace {

constexpr int kChainSteps = 4;

struct LaneScript {
  int rows = 0;
  int draws = 0;  // of its last rows
  int kept = 0;
  bool fails = false;  // its last kept draw is kNone
  int max_drafts = 0;
  int likely_drafts = 0;  // the draft after these takes the chain under its floor
  int position = 0;
  int first_row = 0;

  [[nodiscard]] int last_kept_row() const { return first_row + rows - draws + kept - 1; }
  [[nodiscard]] int drafts() const { return kept == 0 || fails ? 0 : std::min(max_drafts, likely_drafts); }
  [[nodiscard]] bool chained_after(int steps) const {
    return kept > 0 && !fails && steps < max_drafts && steps <= likely_drafts;
  }
};

LaneScript draw_script(Dice& dice, int lane) {
  LaneScript script{.rows = 1 + dice.below(kMaxDrafts + 1), .position = dice.below(5000)};
  const int draws[] = {script.rows, script.rows, script.rows, 1, script.rows, 0};  // 1 and 0: prompt chunks
  script.draws = draws[lane % 6];
  const int kept[] = {script.draws, 1 + dice.below(std::max(script.draws, 1)), 1, script.draws};
  script.kept = std::min(script.draws, kept[lane % 4]);
  script.fails = lane % 7 == 4;
  script.max_drafts = lane == 0 ? kChainSteps : dice.below(kChainSteps + 1);
  script.likely_drafts = lane % 2 == 0 ? kChainSteps : dice.below(kChainSteps);
  return script;
}

Token draft_of(int lane, int step) { return 7000 + 10 * lane + step; }

// The likeliest tokens beside a draft. The last is absent.
Drawn rival_of(int lane, int rank) {
  return {rank == kDraftRivals - 1 ? kNone : 100 * lane + rank, -3.0F - static_cast<float>(rank)};
}

class ChainCheck {
 public:
  ChainCheck(Trial& trial, int lanes) : trial_(trial), lanes_(lanes) {
    Dice dice(lanes);
    for (int lane = 0; lane < lanes; ++lane) add_lane(lane, draw_script(dice, lane));
  }

  void run() {
    const GuardedBytes rows = guarded(trial_, "the batch's rows", rows_);
    const GuardedBytes segments = guarded(trial_, "the batch's segments", segments_);
    const GuardedBytes rules = guarded(trial_, "the rules", rules_);
    const GuardedBytes drawn = guarded(trial_, "the draws", drawn_);
    const GuardedBytes chain_rows(trial_, "the chain's rows", lanes_ * sizeof(RowInfo));
    const GuardedBytes chain_segments(trial_, "the chain's segments", lanes_ * sizeof(Segment));
    const GuardedBytes chain_draws(trial_, "the chain's draws", lanes_ * sizeof(Draw));
    const GuardedBytes sources(trial_, "the chain's sources", lanes_ * sizeof(int32_t));
    const GuardedBytes results(trial_, "the results", lanes_ * sizeof(LaneResult));
    std::vector<Drawn> ranks(static_cast<size_t>(lanes_) * kMaxTopLogprobs);
    for (int at = 0; at < std::ssize(ranks); ++at) ranks[at] = rival_of(at / kMaxTopLogprobs, at % kMaxTopLogprobs);
    const GuardedBytes rivals = guarded(trial_, "the rivals", ranks);
    const Batch batch{rows.data<RowInfo>(), segments.data<Segment>(), static_cast<int>(rows_.size()), lanes_};
    const Chain chain{{chain_rows.data<RowInfo>(), chain_segments.data<Segment>(), lanes_, lanes_},
                      chain_draws.data<Draw>(),
                      sources.data<int32_t>(),
                      rules.data<LaneRule>(),
                      results.data<LaneResult>(),
                      rivals.data<Drawn>()};

    trial_.launch([&] { trial_.backend.ops.run(op::Accept{batch, drawn.data<Drawn>(), chain}); });
    check_accepted(rows.read<RowInfo>(), segments.read<Segment>(), sources.read<int32_t>());
    for (int steps = 0; steps <= kChainSteps; ++steps) {
      if (steps > 0) {
        const GuardedBytes drafts = guarded(trial_, "the head's draws", mtp_draws(steps - 1));
        trial_.launch([&] { trial_.backend.ops.run(op::Extend{drafts.data<Drawn>(), chain}); });
        drafts.expect_unchanged();
      }
      check_chain(steps, chain_rows.read<RowInfo>(), chain_segments.read<Segment>(), chain_draws.read<Draw>());
    }
    check_results(results.read<LaneResult>());
    rules.expect_unchanged();
    drawn.expect_unchanged();
  }

 private:
  // A row's token is its index, so a right draw is the index of the next row.
  void add_lane(int lane, LaneScript script) {
    script.first_row = static_cast<int>(rows_.size());
    segments_.push_back({lanes_ - lane, lane + 3, script.first_row, script.rows, script.position});
    rules_.push_back({.settings = {.temperature = lane % 3 * 0.7, .seed = 40U + lane},
                      .first_draw = static_cast<int>(drawn_.size()),
                      .draws = script.draws,
                      .max_drafts = script.max_drafts,
                      .confidence = 0.5F});
    for (int own = 0; own < script.rows; ++own) {
      const int row = script.first_row + own;
      rows_.push_back({lane, script.position + own, row, row + 1});
      if (own < script.rows - script.draws) continue;
      rows_.back().next_token = kNone;
      drawn_.push_back({row == script.last_kept_row() ? (script.fails ? kNone : 9000 + lane) : row + 1});
    }
    scripts_.push_back(script);
  }

  [[nodiscard]] std::vector<Drawn> mtp_draws(int step) const {
    std::vector<Drawn> draws(lanes_);
    for (int lane = 0; lane < lanes_; ++lane) {
      draws[lane] = {draft_of(lane, step), step < scripts_[lane].likely_drafts ? -0.125F : -0.75F};
    }
    return draws;
  }

  void expect(int lane, const char* what, int found, int expected) {
    if (found != expected)
      trial_.breach(Gate::kReference, "lane {}, {}: got {}, expected {}", lane, what, found, expected);
  }

  void check_accepted(const std::vector<RowInfo>& rows, const std::vector<Segment>& segments,
                      const std::vector<int32_t>& sources) {
    for (int lane = 0; lane < lanes_; ++lane) {
      const LaneScript& script = scripts_[lane];
      const int last = script.last_kept_row();
      expect(lane, "rows", segments[lane].rows, last + 1 - script.first_row);
      expect(lane, "source row", sources[lane], script.chained_after(0) ? last : 0);
      for (int row = script.first_row; row < script.first_row + script.rows; ++row) {
        expect(lane, "a row's segment", rows[row].segment, row <= last ? lane : kNone);
        if (row < last) expect(lane, "a row's next token", rows[row].next_token, row + 1);
      }
      if (script.kept > 0) expect(lane, "the last next token", rows[last].next_token, script.fails ? 0 : 9000 + lane);
    }
  }

  void check_chain(int steps, const std::vector<RowInfo>& rows, const std::vector<Segment>& segments,
                   const std::vector<Draw>& draws) {
    for (int lane = 0; lane < lanes_; ++lane) {
      const LaneScript& script = scripts_[lane];
      const bool alive = script.chained_after(steps);
      expect(lane, "the chain's segment", rows[lane].segment, alive ? lane : kNone);
      expect(lane, "the chain's rows", segments[lane].rows, alive ? 1 : 0);
      expect(lane, "the draw's segment", draws[lane].segment, alive ? lane : kNone);
      if (!alive) continue;
      const int position = script.position + script.last_kept_row() - script.first_row + steps;
      expect(lane, "the chain's lane", segments[lane].lane, lanes_ - lane);
      expect(lane, "the row's position", rows[lane].position, position);
      expect(lane, "the segment's position", segments[lane].position, position);
      expect(lane, "the draw's position", draws[lane].position, position + 2);
      if (steps > 0) expect(lane, "the chain's token", rows[lane].next_token, draft_of(lane, steps - 1));
    }
  }

  // With the sampler's own noise.
  [[nodiscard]] double expected_lead(int lane, int step) const {
    const LaneScript& script = scripts_[lane];
    const SamplingSettings& settings = rules_[lane].settings;
    const Drawn draft = mtp_draws(step)[lane];
    const uint64_t key =
        position_key(settings.seed, script.position + script.last_kept_row() - script.first_row + step + 2);
    const auto weight = [&](Drawn drawn) {
      return std::exp(drawn.logprob + settings.temperature * noise_of(token_key(key, drawn.token)));
    };
    double total = weight(draft) + 1 - std::exp(draft.logprob);
    for (int rank = 0; rank < kDraftRivals - 1; ++rank) {
      total += std::min(weight(rival_of(lane, rank)), weight(draft)) - std::exp(rival_of(lane, rank).logprob);
    }
    return weight(draft) / total;
  }

  void check_results(const std::vector<LaneResult>& results) {
    for (int lane = 0; lane < lanes_; ++lane) {
      const int drafts = scripts_[lane].drafts();
      expect(lane, "tokens", results[lane].tokens, scripts_[lane].kept);
      expect(lane, "drafts", results[lane].drafts, drafts);
      for (int step = 0; step < drafts; ++step) {
        expect(lane, "a draft", results[lane].draft_tokens[step], draft_of(lane, step));
        const double lead = expected_lead(lane, step);
        if (std::abs(results[lane].draft_leads[step] - lead) <= 1e-3) continue;
        trial_.breach(Gate::kReference, "lane {}, a lead: got {}, expected {}", lane, results[lane].draft_leads[step],
                      lead);
      }
      const double confidence = std::exp(-0.125 * drafts);
      if (std::abs(results[lane].confidence - confidence) <= drafts * 0x1p-21) continue;
      trial_.breach(Gate::kReference, "lane {}, confidence: got {}, expected {}", lane, results[lane].confidence,
                    confidence);
    }
  }

  Trial& trial_;
  int lanes_;
  std::vector<LaneScript> scripts_;
  std::vector<RowInfo> rows_;
  std::vector<Segment> segments_;
  std::vector<LaneRule> rules_;
  std::vector<Drawn> drawn_;
};

}  // namespace

void add_chain_cases(Cases& cases) {
  cases.add("accept/and extend", [](Trial& trial) {
    for (const uint8_t dirt : {0x7F, 0x00, 0xC5, 0x3C, 0xFF}) {
      trial.dirt = dirt;
      for (const int lanes : {1, 2, 5, 16, 17, 64, 300}) {
        trial.shape = fmt::format("{} lanes", lanes);
        ChainCheck(trial, lanes).run();
      }
    }
  });
}

}  // namespace lockstep::contract
