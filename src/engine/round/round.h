#pragma once

#include <span>
#include <vector>

#include "engine/drafts/draft_vocabulary.h"
#include "engine/engine.h"
#include "engine/memory/lane_store.h"
#include "engine/round/round_tables.h"
#include "models/model.h"

namespace lockstep {

// The most that one round holds.
struct RoundLimits {
  int lanes = 1;
  int rows = 1;
  int draft_rows = 0;  // of all windows together: one part of the log
  int pages_per_lane = 1;
};

struct RoundParts {
  Backend backend;
  Model& model;
  DraftVocabulary& vocabulary;
  const Matrix* screen;  // of lm_head; may be null
  RoundLimits limits;
  RunKind kind = RunKind::kReal;  // a dry one only knows its size
};

// What a round found for one lane. It is valid until the next round starts.
struct LaneReport {
  std::span<const Drawn> scored;
  std::span<const Drawn> drawn;  // the accepted drafts and one more
  const Drawn* top = nullptr;    // kMaxTopLogprobs for each of `scored`, then for each of `drawn`
  std::span<const Token> drafts;
  std::span<const float> draft_logprobs;
  std::span<const float> draft_leads;
};

// One pass of every token's only path: an upload, the trunk, the draws, the MTP layer and its chain, a download, a
// wait. A lane with pending rows must be in the very next round, since the one after that overwrites their log.
class Round {
 public:
  // Reserves the model's activations and the backend's scratch, so a model serves one Round at a time.
  explicit Round(const RoundParts& parts);
  Round(const Round&) = delete;
  Round& operator=(const Round&) = delete;
  virtual ~Round() = default;

  [[nodiscard]] const RoundLimits& limits() const { return limits_; }
  [[nodiscard]] size_t size_bytes() const { return size_bytes_; }
  [[nodiscard]] size_t most_adjustments() const { return most_adjustments_; }

  // Before the first round.
  void attach(LaneStore& store);
  // Records every small pass, and chains of up to `depth` drafts.
  void record_all(int depth);
  // After adapters have reached a matrix that none changed before.
  void renew_adapted_passes();

  // The steps of a round, in order. `lanes` must stay as it is until `wait` returns.
  void start_trunk(std::span<const LaneWork> lanes);
  // For a masked lane: its window's rows, filled with ones.
  std::span<uint32_t> masks(int index);
  void start_tail();
  void wait() { backend_.device.wait(); }
  [[nodiscard]] LaneReport report(int index) const;

  // All the steps at once.
  void run(std::span<const LaneWork> lanes);
  // The same, through Device::profile.
  std::vector<LaunchTime> profile(std::span<const LaneWork> lanes);

 protected:
  // Segments that share the MTP layer's passes.
  struct Group {
    int first = 0;
    int count = 0;
  };

  [[nodiscard]] std::span<const LaneWork> lanes() const { return lanes_; }
  [[nodiscard]] const PassShape& pass() const { return shape_; }
  static int most_drafts(std::span<const LaneWork> lanes);

  // All that follows the trunk in a round that drafts, and then its steps.
  virtual void launch_drafting();
  void draw(const PassShape& shape);
  void accept(const PassShape& shape, Group group);
  void absorb(const PassShape& shape, bool cache_only) { model_.absorb(backend_.ops, batch_of(shape), cache_only); }
  void start_chain(const PassShape& shape, Group group);
  void launch_chain(const PassShape& shape, Group group, int steps);

 private:
  enum class Stage { kOpening, kTrunk, kDraws, kChain };
  enum class MtpWork { kSkip, kAbsorb, kDraft };
  enum class Launch { kReplay, kRecord, kDirect };

  void stage(std::span<const LaneWork> lanes);
  [[nodiscard]] PassShape shape_of(std::span<const LaneWork> lanes) const;
  void upload_masks();
  void download();

  template <typename Work>
  void launch(Stage stage, bool recordable, const PassShape& shape, int variant, const Work& work);
  [[nodiscard]] bool opens_early(const PassShape& shape) const;
  void launch_opening(const PassShape& shape);
  void launch_trunk(const PassShape& shape);
  void launch_tail();
  void record_draws(const PassShape& shape, int depth);
  void launch_draws(const PassShape& shape, MtpWork mtp);

  [[nodiscard]] Batch batch_of(const PassShape& shape) const;
  [[nodiscard]] Chain chain_of(const PassShape& shape, Group group) const;
  [[nodiscard]] RowsView logits_of(const Matrix& matrix, int rows) const;
  void draft(const Chain& chain, RowsView input);

  Backend backend_;
  Model& model_;
  DraftVocabulary& vocabulary_;
  const Matrix* screen_;
  RoundLimits limits_;
  uint64_t identity_;  // keeps its recordings apart from those of other rounds on the backend
  bool padded_;
  int logit_rows_;
  int mask_words_;
  size_t most_adjustments_;
  size_t size_bytes_ = 0;

  Buffer input_, host_input_;
  Buffer output_, host_output_;
  Buffer masks_, host_masks_;
  Buffer chain_tables_, source_rows_, chain_drawn_, chain_rivals_;
  Buffer gathered_, logits_;
  LaneStore* store_ = nullptr;
  LaneMemory memory_;
  std::vector<RowsView> trunk_outputs_;  // by row count: a replay does not call the model, which would return it
  std::vector<int> log_rows_;            // by lane
  int log_part_ = 0;
  Launch launch_ = Launch::kReplay;

  // The round under way.
  std::span<const LaneWork> lanes_;
  std::vector<SegmentTokens> segment_tokens_;
  PassShape shape_;
  int mask_rows_ = 0;
};

}  // namespace lockstep
