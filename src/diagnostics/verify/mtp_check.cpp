#include "diagnostics/verify/mtp_check.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "diagnostics/verify/op_watcher.h"
#include "diagnostics/verify/replies.h"
#include "engine/round/workspace.h"

namespace lockstep {
namespace {

constexpr int kMostMtpLanes = 17;
constexpr int kMostMtpDepth = 5;

// All that the MTP layer did for one lane.
struct MtpRecord {
  std::vector<uint64_t> logits;  // a hash of each row
  std::vector<Token> drafts;
  std::vector<uint32_t> probabilities;
  std::vector<size_t> chain_lengths;
};

const char* differing_part(const MtpRecord& one, const MtpRecord& other) {
  if (one.logits != other.logits) return "logits";
  if (one.chain_lengths != other.chain_lengths) return "confidence stops";
  if (one.drafts != other.drafts) return "drafts";
  return one.probabilities != other.probabilities ? "probabilities" : nullptr;
}

EngineOptions mtp_check_options(const Model& model) {
  if (!model.info().has_mtp) fail("the {} model has no head to check", model.info().architecture);
  return {.context = kPageTokens,
          .parallel = kMostMtpLanes,
          .drafts = kMostMtpDepth,
          .prompt_cache_gib = 0,
          .draft_low_ids = std::min(EngineOptions().draft_low_ids, model.info().vocabulary / 2)};
}

}  // namespace

class MtpCheck::Rig : public OpWatcher {
 public:
  Rig(const Backend& watched, Model& model)
      : OpWatcher(watched), workspace_(backend(), model, mtp_check_options(model)) {
    for (int lane = 0; lane < kMostMtpLanes; ++lane) workspace_.store.map_page(lane, 0, lane);
  }

  // Lanes `first` and on, together.
  std::vector<MtpRecord> draft(const MtpShape& shape, int first, int count, bool planted) {
    planted_ = planted;
    records_.assign(count, {});
    std::vector<std::vector<Token>> tokens(count);
    std::vector<LaneWork> work(count);
    for (int index = 0; index < count; ++index) {
      const int lane = first + index;
      const bool sampled =
          shape.draws == MtpShape::Draws::kSampled || (shape.draws == MtpShape::Draws::kMixed && lane % 2 == 1);
      tokens[index] = random_tokens(1 + (3 * lane + shape.depth) % 7, workspace_.model.info().vocabulary,
                                    lane + shape.lanes * kMostMtpLanes);
      work[index] = {.lane = lane,
                     .slot = lane,
                     .tokens = tokens[index],
                     .rows = static_cast<int>(tokens[index].size()),
                     .draws = true,
                     .settings = {.temperature = sampled ? 0.7 + 0.1 * lane : 0,
                                  .top_p = lane % 3 == 0 ? 1 : 0.95,
                                  .seed = 1000U + lane,
                                  .top_k = lane % 4 < 2 ? 20 : 0},
                     .max_drafts = std::max(shape.depth - lane % 3 / 2, 1),
                     .confidence = shape.confidence};
    }
    run(work);
    for (int index = 0; index < count; ++index) {
      const LaneReport report = workspace_.round->report(index);
      // Windows of several lengths, and a spoiled one among them.
      const int drafts = std::max(static_cast<int>(report.drafts.size()) - work[index].lane % 2, 0);
      tokens[index].push_back(report.drawn[0].token);
      tokens[index].insert(tokens[index].end(), report.drafts.begin(), report.drafts.begin() + drafts);
      if (drafts > 0 && work[index].lane % 3 == 0) tokens[index].back() ^= 1;
      work[index].tokens = std::span(tokens[index]).first(tokens[index].size() - drafts);
      work[index].drafts = std::span(tokens[index]).last(drafts);
      work[index].rows = drafts + 1;
    }
    run(work);
    return records_;
  }

  int take_stopped_chains() { return std::exchange(stopped_chains_, 0); }

 private:
  void run(std::span<const LaneWork> work) {
    workspace_.round->run(work);
    for (int index = 0; index < std::ssize(work); ++index) {
      const LaneReport report = workspace_.round->report(index);
      if (report.drawn.back().token == kNone) fail("the head check met logits that are not finite");
      MtpRecord& record = records_[index];
      record.drafts.insert(record.drafts.end(), report.drafts.begin(), report.drafts.end());
      for (const float logprob : report.draft_logprobs) record.probabilities.push_back(bits_of(logprob));
      for (const float lead : report.draft_leads) record.probabilities.push_back(bits_of(lead));
      record.chain_lengths.push_back(report.drafts.size());
      stopped_chains_ += std::ssize(report.drafts) < work[index].max_drafts ? 1 : 0;
    }
  }

  void after_op(const Op& call) override {
    if (const auto* sample = std::get_if<op::Sample>(&call)) after_sample(sample->sampling, sample->logits);
    if (const auto* accept = std::get_if<op::Accept>(&call); accept != nullptr && planted_ && records_.size() > 1) {
      inner().device.copy(accept->chain.source_rows + 1, accept->chain.source_rows, sizeof(int32_t));
    }
  }

  void after_sample(const Sampling& sampling, RowsView logits) {
    if (sampling.adjustments != nullptr) return;  // the trunk's
    const std::vector<Draw> draws = inner().device.fetch(sampling.draws, logits.count);
    const std::vector<uint64_t> hashes = hash_rows(logits);
    for (int index = 0; index < logits.count; ++index) {
      if (draws[index].segment != kNone) records_[index].logits.push_back(hashes[index]);
    }
  }

  Workspace workspace_;
  std::vector<MtpRecord> records_;  // by segment
  bool planted_ = false;
  int stopped_chains_ = 0;
};

std::string MtpShape::name() const {
  constexpr std::array kNames = {"greedy", "sampled", "mixed"};
  return fmt::format("{} {} lanes, depth {}, confidence {}", lanes, kNames[static_cast<int>(draws)], depth, confidence);
}

std::vector<MtpShape> mtp_shapes() {
  std::vector<MtpShape> shapes;
  for (const auto draws : {MtpShape::Draws::kGreedy, MtpShape::Draws::kSampled, MtpShape::Draws::kMixed}) {
    shapes.insert(shapes.end(), {{2, draws, 1, 0},
                                 {2, draws, kMostMtpDepth, 0.05F},
                                 {3, draws, 3, 0},
                                 {4, draws, 4, 0.5F},
                                 {5, draws, 3, 0.2F},
                                 {8, draws, 2, 0}});
  }
  shapes.push_back({kMostMtpLanes - 1, MtpShape::Draws::kSampled, 2, 0.1F});
  shapes.push_back({kMostMtpLanes, MtpShape::Draws::kMixed, 3, 0.1F});
  return shapes;
}

MtpCheck::MtpCheck(Backend& backend, Model& model) : rig_(std::make_unique<Rig>(backend, model)) {}

MtpCheck::~MtpCheck() = default;

MtpResult MtpCheck::run(const MtpShape& shape, bool planted) {
  rig_->take_stopped_chains();
  const std::vector<MtpRecord> together = rig_->draft(shape, 0, shape.lanes, planted);
  MtpResult result{.stopped_chains = rig_->take_stopped_chains()};
  for (int lane = 0; lane < shape.lanes && result.difference.empty(); ++lane) {
    result.drafts += static_cast<int>(together[lane].drafts.size());
    if (const char* part = differing_part(together[lane], rig_->draft(shape, lane, 1, planted).front())) {
      result.difference = fmt::format("lane {} has other {} than alone", lane, part);
    }
  }
  return result;
}

}  // namespace lockstep
