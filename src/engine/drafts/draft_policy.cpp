#include "engine/drafts/draft_policy.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace lockstep {
namespace {

// The MTP layer's grades go by the draft's lead.
constexpr std::array kMtpGradeEdges = {0.3F, 0.45F, 0.6F, 0.75F, 0.87F, 0.95F, 0.985F};
constexpr Acceptance::Priors kMtpPriors = {0.35F, 0.45F, 0.55F, 0.65F, 0.75F, 0.85F, 0.9F, 0.95F};
// A copy's go by the length of the match before the token.
constexpr std::array kCopyGradeEdges = {4, 6, 8, 12, 20, 32, CopyFinder::kLongestMatch};
constexpr Acceptance::Priors kCopyPriors = {0.3F, 0.4F, 0.5F, 0.65F, 0.75F, 0.85F, 0.9F, 0.95F};
constexpr float kFirstChance = 0.75F;    // of each draft, until there are any
constexpr int kLeastFixedCopyGrade = 3;  // where cost does not decide, a copy needs a match of 8

// More lanes bring more evidence in the same time, so estimates can rest on more.
constexpr float kLaneMemory = 128;
constexpr int kMostMemoryLanes = 16;

constexpr double kLeastDraftGain = 1.02;  // under this, the estimate may well be wrong and plain is as good
constexpr double kTrialShare = 0.005;     // of the time, for passes of the MTP layer that only keep the estimates fresh
// A depth is judged at its mean width, which flatters a deep chain where few lanes leave the width to chance.
constexpr double kLonePassGain = 0.015;

template <typename Edges, typename Value>
int grade_of(const Edges& edges, Value value) {
  return static_cast<int>(std::ranges::upper_bound(edges, value) - edges.begin());
}

void rate_guess(Guess& guess, const Acceptance& acceptance) {
  const float trust = guess.record.ratio(1, 16);
  float chance = 1;
  for (int index = 0; index < guess.count; ++index) {
    chance *= std::min(acceptance.chance(guess.grades[index]) * trust, 0.99F);
    guess.chances[index] = chance;
  }
}

void score_guess(Guess& guess, Acceptance& acceptance, std::span<const Token> gained, float memory) {
  for (int index = 0; index < std::min<int>(guess.count, std::ssize(gained)); ++index) {
    const bool hit = guess.tokens[index] == gained[index];
    guess.record.add(hit, acceptance.chance(guess.grades[index]), 64);
    acceptance.add(guess.grades[index], hit, memory);
    if (!hit) break;
  }
  guess.count = 0;
}

// Where rows fetch experts, a few percent are all that there is to gain, and their price is well known.
double least_gain(const RoundCost& cost) { return cost.fetches_experts() ? 1 : kLeastDraftGain; }

}  // namespace

void DraftPolicy::DepthRecord::add(float chance, float memory) {
  if (chains >= memory) {
    for (float& count : drafts) count /= 2;
    for (float& count : kept) count /= 2;
    chains /= 2;
  }
  const int bin = std::min(static_cast<int>(chance * kChanceBins), kChanceBins - 1);
  drafts[bin] += 1;
  kept[bin] += chance;
  chains += 1;
}

DraftPolicy::DraftPolicy(std::optional<int> fixed_depth, bool has_mtp, int draft_rows, RoundCost cost)
    : fixed_depth_(fixed_depth),
      has_mtp_(has_mtp),
      draft_rows_(draft_rows),
      cost_(std::move(cost)),
      mtp_acceptance_(kMtpPriors),
      copies_(kCopyPriors),
      memory_(kLaneMemory) {
  recent_steps_.fill(kFirstChance);
  for (int depth = 0; depth < kMostAutoDepth; ++depth)
    depths_[depth].add(std::pow(kFirstChance, depth + 1.0F), memory_);
}

void DraftPolicy::look_for_copy(LaneDrafts& lane, std::span<const Token> tokens) {
  const CopyFinder::Match match = lane.finder.find(tokens);
  Guess& copy = lane.copy;
  copy.count = match.length > 0 ? lane.limit : 0;
  const int distance = static_cast<int>(tokens.size()) - match.source;
  for (int index = 0; index < copy.count; ++index) {
    copy.tokens[index] = index < distance ? tokens[match.source + index] : copy.tokens[index - distance];
    copy.grades[index] = grade_of(kCopyGradeEdges, match.length + index);
  }
  rate_guess(copy, copies_);
}

const Guess& DraftPolicy::better_guess(const LaneDrafts& lane) const {
  if (lane.copy.count == 0 || (fixed_depth_ && lane.copy.grades[0] < kLeastFixedCopyGrade)) return lane.mtp;
  // Unlikely drafts will not be verified, so they do not speak for their source.
  const auto worth = [&](const Guess& guess) {
    return std::accumulate(guess.chances.begin(), guess.chances.begin() + std::min(guess.count, lane.limit), 0.0F,
                           [](float sum, float chance) { return sum + std::max(chance - 0.2F, chance / 8); });
  };
  return worth(lane.copy) > worth(lane.mtp) ? lane.copy : lane.mtp;
}

void DraftPolicy::fill_windows(std::span<LaneDrafts* const> lanes, int other_lanes) {
  memory_ = kLaneMemory * static_cast<float>(std::min<size_t>(lanes.size(), kMostMemoryLanes));
  offers_.clear();
  for (int index = 0; index < std::ssize(lanes); ++index) {
    LaneDrafts& lane = *lanes[index];
    const Guess& guess = better_guess(lane);
    lane.window.assign(guess.tokens.begin(), guess.tokens.begin() + std::min(guess.count, lane.limit));
    for (size_t draft = 0; draft < lane.window.size(); ++draft) offers_.push_back({guess.chances[draft], index});
  }
  if (fixed_depth_) return;
  // Chances fall along a window, so what is left of each is a prefix.
  std::ranges::sort(offers_, std::greater(), &Offer::chance);
  const size_t taken = offers_worth_taking(static_cast<int>(lanes.size()), other_lanes);
  for (const Offer& offer : std::span(offers_).subspan(taken)) lanes[offer.lane]->window.pop_back();
}

// Near its best the rate hardly depends on a round's width, so a free choice would swing with every small change in
// acceptance, and every sequence's pace with it. So only a few widths are tried: that of all offers, and those that
// fill their tiles and, while the MTP layer runs, have room for a draft a lane.
size_t DraftPolicy::offers_worth_taking(int drafting_lanes, int other_lanes) const {
  const int lanes = drafting_lanes + other_lanes;
  const int least = depth_ > 0 && !cost_.fetches_experts() ? drafting_lanes : 1;
  const int most = std::min<int>(std::ssize(offers_), draft_rows_);
  double tokens = lanes;
  double best_rate = least_gain(cost_) * tokens / seconds(lanes, lanes, depth_);
  size_t best = 0;
  for (int count = 1; count <= most; ++count) {
    tokens += offers_[count - 1].chance;
    if (count < most && (count < least || cost_.tiled(lanes + count) > lanes + count)) continue;
    const double rate = tokens / seconds(lanes, lanes + count, depth_);
    if (rate <= best_rate) continue;
    best_rate = rate;
    best = count;
  }
  return best;
}

int DraftPolicy::mtp_depth(int lanes, int other_lanes) {
  if (!has_mtp_ || lanes == 0) return depth_ = 0;
  if (fixed_depth_) return *fixed_depth_;
  depth_ = best_depth(lanes, other_lanes);
  if (depth_ > 0) return depth_;
  const int all = lanes + other_lanes;
  const double share = seconds(all, all, 1) / seconds(all, all, 0) - 1;
  if (++rounds_since_trial_ * kTrialShare < share) return 0;
  rounds_since_trial_ = 0;
  return 1;
}

// Tries each depth with each of those widths, whose rows go to the likeliest drafts.
int DraftPolicy::best_depth(int lanes, int other_lanes) const {
  const int all = lanes + other_lanes;
  double best_rate = least_gain(cost_) * all / seconds(all, all, 0);
  int best = 0;
  std::array<double, kChanceBins> drafts{};
  std::array<double, kChanceBins> kept{};
  for (int depth = 1; depth <= kMostAutoDepth; ++depth) {
    const auto consider = [&](double rows, double tokens) {
      if (rows < all + lanes && !cost_.fetches_experts()) return;
      const double rate = tokens / seconds(all, rows, depth) / (1 + kLonePassGain / lanes * (depth - 1));
      if (rate <= best_rate) return;
      best_rate = rate;
      best = depth;
    };
    const DepthRecord& record = depths_[depth - 1];
    const double weight = lanes / double{record.chains};
    double rows = all;
    double tokens = all;
    int width = cost_.tiled(all + 1);
    for (int bin = kChanceBins - 1; bin >= 0; --bin) {
      drafts[bin] += weight * record.drafts[bin];
      kept[bin] += weight * record.kept[bin];
      for (; width < rows + drafts[bin] && width <= all + draft_rows_; width = cost_.tiled(width + 1)) {
        consider(width, tokens + (width - rows) * kept[bin] / drafts[bin]);
      }
      rows += drafts[bin];
      tokens += kept[bin];
      if (cost_.fetches_experts() && rows <= all + draft_rows_) consider(rows, tokens);
    }
    if (lanes * depth <= draft_rows_) consider(all + lanes * depth, tokens);
  }
  return best;
}

// Rows that the MTP layer skips stay zeros in its pages, which makes later drafts worse. So it skips only where it is
// seldom right anyway, and the round is so narrow that its few launches count.
bool DraftPolicy::mtp_is_wanted(int rows) const {
  const DepthRecord& first = depths_[0];
  return has_mtp_ && fixed_depth_ != 0 &&
         (rows >= 16 || std::accumulate(first.kept.begin(), first.kept.end(), 0.0F) > 0.3F * first.chains);
}

void DraftPolicy::learn(LaneDrafts& lane, std::span<const Token> gained) {
  score_guess(lane.mtp, mtp_acceptance_, gained, memory_);
  score_guess(lane.copy, copies_, gained, memory_);
}

void DraftPolicy::take_chain(LaneDrafts& lane, int depth, std::span<const Token> tokens, std::span<const float> leads) {
  Guess& mtp = lane.mtp;
  mtp.count = static_cast<int>(tokens.size());
  for (int index = 0; index < mtp.count; ++index) {
    mtp.tokens[index] = tokens[index];
    mtp.grades[index] = grade_of(kMtpGradeEdges, leads[index]);
  }
  rate_guess(mtp, mtp_acceptance_);
  if (depth == 0) return;
  // Past the depth, the chain is taken to go on as recent ones did. So no record grows stale, and a depth that only
  // seems to pay is tried and found out.
  float chance = 1;
  for (int index = 0; index < kMostAutoDepth; ++index) {
    float& recent = recent_steps_[next_step_++ % recent_steps_.size()];
    if (index < depth) recent = index < mtp.count && chance > 0 ? mtp.chances[index] / chance : 0;
    chance *= recent;
    depths_[index].add(chance, memory_);
  }
}

}  // namespace lockstep
