#include "diagnostics/bench/ablations.h"

#include "diagnostics/verify/op_watcher.h"
#include "engine/round/round.h"
#include "ops/sampler_rule.h"

namespace lockstep {
namespace {

class DeltaNetByLane final : public OpWatcher {
 public:
  using OpWatcher::OpWatcher;

  [[nodiscard]] bool can_be_recorded() const override { return inner().ops.can_be_recorded(); }

 private:
  void queue(const Op& call) override {
    const auto* all = std::get_if<op::Recur>(&call);
    if (all == nullptr) return inner().ops.run(call);
    for (int index = 0; index < all->batch.segment_count; ++index) {
      const Batch lane{all->batch.rows, all->batch.segments + index, all->batch.row_count, 1, all->batch.memory};
      inner().ops.run(op::Recur{all->layer, lane, all->projected, all->out});
    }
  }
};

class AblatedRound final : public Round {
 public:
  AblatedRound(const RoundParts& parts, Ablations ablate) : Round(parts), ablate_(ablate) {}

 private:
  void launch_drafting() override {
    const std::vector<Group> groups = split_groups();
    if (groups.size() < 2) return Round::launch_drafting();
    draw(pass());
    for (const Group group : groups) accept(pass(), group);
    absorb(pass(), false);
    for (const Group group : groups) {
      const int depth = most_drafts(lanes().subspan(group.first, group.count));
      if (depth == 0) continue;
      start_chain(pass(), group);
      launch_chain(pass(), group, depth - 1);
    }
  }

  [[nodiscard]] std::vector<Group> split_groups() const {
    std::vector<Group> groups;
    bool joinable = false;
    for (int index = 0; index < std::ssize(lanes()); ++index) {
      const bool shares = !ablate_.batch_mtp && (!ablate_.sampled_mtp || is_greedy(lanes()[index].settings));
      if (!shares || !joinable) groups.push_back({index, 0});
      ++groups.back().count;
      joinable = shares;
    }
    return groups;
  }

  Ablations ablate_;
};

}  // namespace

RoundMaker ablated_rounds(Ablations ablate) {
  if (!ablate.sampled_mtp && !ablate.batch_mtp && !ablate.deltanet_lanes) return {};
  return [ablate](const RoundParts& parts) {
    if (!ablate.deltanet_lanes) return std::make_unique<AblatedRound>(parts, ablate);
    const auto split = std::make_shared<DeltaNetByLane>(parts.backend);
    const Backend backend{parts.backend.device, parts.backend.weights, *split, split};
    return std::make_unique<AblatedRound>(
        RoundParts{backend, parts.model, parts.vocabulary, parts.screen, parts.limits, parts.kind}, ablate);
  };
}

}  // namespace lockstep
