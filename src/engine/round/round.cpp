#include "engine/round/round.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "ops/sampler_rule.h"

namespace lockstep {
namespace {

constexpr int kLeastLogitRows = 128;           // scoring goes through lm_head in blocks of at least this many rows
constexpr size_t kRoundAdjustments = 1 << 20;  // lanes that would pass this take turns

uint64_t next_round_identity() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

int most_drafts(std::span<const LaneWork> lanes) {
  int drafts = 0;
  for (const LaneWork& work : lanes) drafts = std::max(drafts, work.max_drafts);
  return drafts;
}

}  // namespace

Round::Round(Backend& ops, Model& model, DraftVocabulary& vocabulary, const RoundLimits& limits,
             const Ablations& ablate)
    : ops_(ops),
      model_(model),
      vocabulary_(vocabulary),
      limits_(limits),
      ablate_(ablate),
      identity_(next_round_identity()),
      padded_(!ops.info().is_host),
      logit_rows_(std::max(row_bucket(limits.lanes + limits.draft_rows), kLeastLogitRows)),
      mask_words_(ceil_div(model.lm_head().outputs(), 32)),
      most_adjustments_(std::clamp<size_t>(kRoundAdjustments, model.lm_head().outputs(),
                                           static_cast<size_t>(model.lm_head().outputs()) * limits.lanes)),
      log_rows_(limits.lanes) {
  limits_.rows = row_bucket(std::max(limits.rows, limits.lanes + limits.draft_rows));
  logit_rows_ = std::min(logit_rows_, limits_.rows);
  trunk_outputs_.resize(limits_.rows + 1);
  const auto allocate = [&](size_t bytes) {
    size_bytes_ += bytes;
    return ops.allocate(bytes);
  };
  const PassShape largest{limits_.rows, limits_.lanes, limits_.rows};
  input_ = allocate(InputTables::size_bytes(largest, most_adjustments_));
  output_ = allocate(OutputTables::size_bytes(largest, true));
  masks_ = allocate(sizeof(uint32_t) * mask_words_ * (limits.lanes + limits.draft_rows));
  host_input_ = ops.allocate_staging(input_.size_bytes());
  host_output_ = ops.allocate_staging(output_.size_bytes());
  host_masks_ = ops.allocate_staging(masks_.size_bytes());
  chain_tables_ = allocate(InputTables::size_bytes({limits.lanes, limits.lanes, limits.lanes}, 0));
  source_rows_ = allocate(sizeof(int32_t) * limits.lanes);
  chain_drawn_ = allocate(sizeof(Drawn) * limits.lanes);
  chain_rivals_ = allocate(sizeof(Drawn) * kMaxTopLogprobs * limits.lanes);
  gathered_ = allocate(sizeof(Bf16) * model.lm_head().inputs() * logit_rows_);
  logits_ = allocate(sizeof(Bf16) * logits_of(model.lm_head(), 1).stride * logit_rows_);

  const LayerBytes& bytes = model.info().lane_bytes;
  memory_ = {nullptr, bytes.slot, nullptr, bytes.log_row, nullptr, bytes.page, nullptr, limits.pages_per_lane};
  model.split_deltanet_by_lane(ablate.deltanet_lanes);
  size_bytes_ += model.reserve(ops, limits_.rows, limits.lanes);
  launch_ = Launch::kDirect;
  size_bytes_ += ops.reserve_scratch([&] {
    launch_trunk(largest);
    launch_draws(largest, model.info().has_mtp ? MtpWork::kDraft : MtpWork::kSkip);
    if (model.info().has_mtp) launch_chain(largest, {0, limits.lanes}, 1);
  });
  launch_ = Launch::kReplay;
}

void Round::attach(LaneStore& store) {
  store_ = &store;
  memory_ = store.memory();
}

void Round::record_all(int depth) {
  if (!padded_) return;
  launch_ = Launch::kRecord;
  for (const PassShape& shape : recorded_shapes(limits_.rows, limits_.lanes)) {
    launch_trunk(shape);
    if (shape.rows > row_bucket(shape.segments + limits_.draft_rows)) continue;  // only prompts make such a pass
    launch_draws(shape, MtpWork::kSkip);
    if (depth == 0) continue;
    launch_draws(shape, MtpWork::kAbsorb);
    launch_draws(shape, MtpWork::kDraft);
    if (shape.rows != row_bucket(shape.segments)) continue;
    for (int steps = 1; steps < depth; ++steps) launch_chain(shape, {0, shape.segments}, steps);
  }
  launch_ = Launch::kReplay;
}

void Round::start_trunk(std::span<const LaneWork> lanes) {
  stage(lanes);
  launch_trunk(shape_);
  std::fill_n(host_masks_.data<uint32_t>(), static_cast<size_t>(mask_rows_) * mask_words_, ~uint32_t{0});
}

std::span<uint32_t> Round::masks(int index) {
  const InputTables tables(host_input_.data(), shape_);
  const LaneRule& rule = tables.rules[index];
  const auto words = static_cast<size_t>(mask_words_);
  return {host_masks_.data<uint32_t>() + tables.draws[rule.first_draw].mask * words, rule.draws * words};
}

void Round::start_tail() {
  upload_masks();
  launch_tail();
  download();
}

LaneReport Round::report(int index) const {
  const OutputTables output(host_output_.data(), shape_);
  const LaneResult& result = output.results[index];
  const int scored = lanes_[index].scored_rows;
  const int first = InputTables(host_input_.data(), shape_).rules[index].first_draw - scored;
  return {.scored = {output.drawn + first, static_cast<size_t>(scored)},
          .drawn = {output.drawn + first + scored, static_cast<size_t>(result.tokens)},
          .top = output.top + ptrdiff_t{first} * kMaxTopLogprobs,
          .drafts = {result.draft_tokens, static_cast<size_t>(result.drafts)},
          .draft_logprobs = {result.draft_logprobs, static_cast<size_t>(result.drafts)},
          .draft_leads = {result.draft_leads, static_cast<size_t>(result.drafts)}};
}

void Round::run(std::span<const LaneWork> lanes) {
  start_trunk(lanes);
  start_tail();
  wait();
}

std::vector<LaunchTime> Round::profile(std::span<const LaneWork> lanes) {
  stage(lanes);
  launch_ = Launch::kDirect;
  std::vector<LaunchTime> times = ops_.profile([&] {
    launch_trunk(shape_);
    launch_tail();
  });
  launch_ = Launch::kReplay;
  download();
  wait();
  return times;
}

void Round::stage(std::span<const LaneWork> lanes) {
  lanes_ = lanes;
  shape_ = shape_of(lanes);
  log_part_ = 1 - log_part_;
  TableWriter writer(host_input_.data(), shape_, log_part_ * limits_.draft_rows);
  segment_tokens_.clear();
  for (const LaneWork& work : lanes) {
    if (work.rows > 0) segment_tokens_.push_back({work.tokens, writer.rows(), work.rows});
    writer.add(work, log_rows_[work.lane]);
  }
  mask_rows_ = writer.masks();
  store_->flush_page_table();
  ops_.upload(input_.data(), host_input_.data(), writer.finish());
  model_.prepare(ops_, segment_tokens_);
}

PassShape Round::shape_of(std::span<const LaneWork> lanes) const {
  PassShape live{.segments = static_cast<int>(lanes.size())};
  int drafts = 0;
  size_t adjustments = 0;
  for (const LaneWork& work : lanes) {
    live.rows += work.rows;
    live.draws += work.scored_rows + work.window();
    drafts += work.drafts;
    adjustments += work.adjustments.size();
  }
  if (live.segments < 1 || live.segments > limits_.lanes || live.rows > limits_.rows || drafts > limits_.draft_rows ||
      adjustments > most_adjustments_) {
    fail("a round holds 1 to {} lanes, {} rows, {} drafts and {} adjustments, not {}, {}, {} and {}", limits_.lanes,
         limits_.rows, limits_.draft_rows, most_adjustments_, live.segments, live.rows, drafts, adjustments);
  }
  PassShape shape{std::max(live.rows, 1), live.segments, live.draws};
  if (padded_) {
    shape.rows = row_bucket(std::max(live.rows, live.segments));
    shape.segments = segment_bucket(live.segments, limits_.lanes);
  }
  if (live.draws == live.rows && live.rows > 0) shape.draws = shape.rows;
  return shape;
}

void Round::split_groups() {
  groups_.clear();
  if (!ablate_.batch_mtp && !ablate_.sampled_mtp) return;
  bool joinable = false;
  for (int index = 0; index < std::ssize(lanes_); ++index) {
    const bool shares = !ablate_.batch_mtp && is_greedy(lanes_[index].settings);
    if (!shares || !joinable) groups_.push_back({index, 0});
    ++groups_.back().count;
    joinable = shares;
  }
}

void Round::upload_masks() {
  if (mask_rows_ > 0) ops_.upload(masks_.data(), host_masks_.data(), sizeof(uint32_t) * mask_words_ * mask_rows_);
}

void Round::download() {
  const bool with_top = std::ranges::any_of(lanes_, [](const LaneWork& work) { return work.top_logprobs > 0; });
  ops_.download(host_output_.data(), output_.data(), OutputTables::size_bytes(shape_, with_top));
}

template <typename Work>
void Round::launch(Stage stage, bool recordable, const PassShape& shape, int variant, const Work& work) {
  if (!recordable || !padded_ || launch_ == Launch::kDirect || shape.rows > kMostRecordedRows) return work();
  const auto field = [](auto value, int shift) { return static_cast<uint64_t>(value) << shift; };
  const uint64_t key =
      field(identity_, 46) | field(stage, 44) | field(shape.segments, 31) | field(shape.rows, 22) | field(variant, 0);
  if (launch_ == Launch::kRecord) return ops_.record(key, work);
  ops_.replay(key, work);
}

void Round::launch_trunk(const PassShape& shape) {
  launch(Stage::kTrunk, true, shape, 0,
         [this, shape] { trunk_outputs_[shape.rows] = model_.forward(ops_, batch_of(shape)); });
}

void Round::launch_tail() {
  const int depth = most_drafts(lanes_);
  if (depth == 0) {
    const bool absorbs = model_.info().has_mtp && std::ranges::any_of(lanes_, &LaneWork::absorbs);
    return launch_draws(shape_, absorbs ? MtpWork::kAbsorb : MtpWork::kSkip);
  }
  vocabulary_.flush();
  split_groups();
  if (groups_.size() < 2) {
    launch_draws(shape_, MtpWork::kDraft);
    return launch_chain(shape_, {0, shape_.segments}, depth - 1);
  }
  draw(shape_);
  for (const Group group : groups_) accept(shape_, group);
  model_.absorb(ops_, batch_of(shape_), false);
  for (const Group group : groups_) {
    const int own_depth = most_drafts(lanes_.subspan(group.first, group.count));
    if (own_depth == 0) continue;
    const Chain chain = chain_of(shape_, group);
    draft(chain, model_.start_chain(ops_, batch_of(shape_), chain));
    launch_chain(shape_, group, own_depth - 1);
  }
}

// A pass with prompt rows launches these few ops one by one: the host is far ahead of the trunk by then.
void Round::launch_draws(const PassShape& shape, MtpWork mtp) {
  launch(Stage::kDraws, shape.draws == shape.rows, shape, static_cast<int>(mtp), [this, shape, mtp] {
    const Group all{0, shape.segments};
    draw(shape);
    accept(shape, all);
    if (mtp != MtpWork::kSkip) model_.absorb(ops_, batch_of(shape), mtp == MtpWork::kAbsorb);
    if (mtp != MtpWork::kDraft) return;
    const Chain chain = chain_of(shape, all);
    draft(chain, model_.start_chain(ops_, batch_of(shape), chain));
  });
}

void Round::launch_chain(const PassShape& shape, Group group, int steps) {
  if (steps == 0) return;
  // A chain's tables do not depend on the trunk's rows, so the key holds its own in their place.
  const PassShape own{group.count, shape.segments};
  launch(Stage::kChain, true, own, group.first * (kMaxDrafts + 1) + steps, [this, own, group, steps] {
    const Chain chain = chain_of(own, group);
    for (int step = 0; step < steps; ++step) draft(chain, model_.step_chain(ops_, chain));
  });
}

Batch Round::batch_of(const PassShape& shape) const {
  const InputTables tables(input_.data(), shape);
  return {tables.rows, tables.segments, shape.rows, shape.segments, memory_};
}

Chain Round::chain_of(const PassShape& shape, Group group) const {
  const InputTables own(chain_tables_.data(), {limits_.lanes, limits_.lanes, limits_.lanes});
  return {.batch = {own.rows + group.first, own.segments + group.first, group.count, group.count, memory_},
          .draws = own.draws + group.first,
          .source_rows = source_rows_.data<int32_t>() + group.first,
          .rules = InputTables(input_.data(), shape).rules + group.first,
          .results = OutputTables(output_.data(), shape).results + group.first,
          .rivals = chain_rivals_.data<Drawn>()};
}

RowsView Round::logits_of(const Matrix& matrix, int rows) const {
  return {logits_.data<Bf16>(), rows, matrix.outputs(), round_up(matrix.outputs(), kRowAlignment)};
}

void Round::draw(const PassShape& shape) {
  const InputTables input(input_.data(), shape);
  const OutputTables output(output_.data(), shape);
  const RowsView hidden = trunk_outputs_[shape.rows];
  for (int first = 0; first < shape.draws; first += logit_rows_) {
    const int count = std::min(logit_rows_, shape.draws - first);
    RowsView block{gathered_.data<Bf16>(), count, hidden.width, hidden.width};
    if (shape.draws == shape.rows) {
      block = {hidden.row(first), count, hidden.width, hidden.stride};
    } else {
      ops_.gather(hidden, &input.draws[first].row, sizeof(Draw) / sizeof(int32_t), block);
    }
    const RowsView logits = logits_of(model_.lm_head(), count);
    ops_.linear(model_.lm_head(), block, logits);
    ops_.sample({.draws = input.draws + first,
                 .rules = input.rules,
                 .rows = input.rows,
                 .adjustments = input.adjustments,
                 .masks = masks_.data<uint32_t>(),
                 .drawn = output.drawn + first,
                 .top = output.top + ptrdiff_t{first} * kMaxTopLogprobs},
                logits);
  }
}

void Round::accept(const PassShape& shape, Group group) {
  Batch batch = batch_of(shape);
  batch.segments += group.first;
  batch.segment_count = group.count;
  ops_.accept(batch, OutputTables(output_.data(), shape).drawn, chain_of(shape, group));
}

void Round::draft(const Chain& chain, RowsView input) {
  const RowsView logits = logits_of(vocabulary_.matrix(), input.count);
  ops_.linear(vocabulary_.matrix(), input, logits);
  ops_.sample({.draws = chain.draws,
               .rules = chain.rules,
               .rows = chain.batch.rows,
               .column_tokens = vocabulary_.column_tokens(),
               .drawn = chain_drawn_.data<Drawn>(),
               .top = chain.rivals},
              logits);
  ops_.extend(chain_drawn_.data<Drawn>(), chain);
}

}  // namespace lockstep
