#include "engine/round/round.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "base/restoring.h"

namespace lockstep {
namespace {

constexpr int kLeastLogitRows = 128;           // scoring goes through lm_head in blocks of at least this many rows
constexpr size_t kRoundAdjustments = 1 << 20;  // lanes that would pass this take turns

constexpr uint64_t kAdaptedKey = 1 << 21;

uint64_t next_round_identity() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

}  // namespace

Round::Round(const RoundParts& parts)
    : backend_(parts.backend),
      model_(parts.model),
      vocabulary_(parts.vocabulary),
      screen_(parts.screen),
      limits_(parts.limits),
      identity_(next_round_identity()),
      padded_(backend_.device.info().traits.records_passes),
      logit_rows_(std::max(row_bucket(limits_.lanes + limits_.draft_rows), kLeastLogitRows)),
      mask_words_(ceil_div(model_.lm_head().outputs(), 32)),
      most_adjustments_(std::clamp<size_t>(kRoundAdjustments, model_.lm_head().outputs(),
                                           static_cast<size_t>(model_.lm_head().outputs()) * limits_.lanes)),
      log_rows_(limits_.lanes) {
  const RoundLimits& limits = parts.limits;
  Model& model = parts.model;
  limits_.rows = row_bucket(std::max(limits.rows, limits.lanes + limits.draft_rows));
  logit_rows_ = std::min(logit_rows_, limits_.rows);
  trunk_outputs_.resize(limits_.rows + 1);
  Allocator memory(backend_.device, parts.kind);
  const PassShape largest{limits_.rows, limits_.lanes, limits_.rows};
  input_ = memory.allocate(InputTables::size_bytes(largest, most_adjustments_));
  output_ = memory.allocate(OutputTables::size_bytes(largest, true));
  masks_ = memory.allocate(sizeof(uint32_t) * mask_words_ * (limits.lanes + limits.draft_rows));
  host_input_ = memory.allocate_staging(input_.size_bytes());
  host_output_ = memory.allocate_staging(output_.size_bytes());
  host_masks_ = memory.allocate_staging(masks_.size_bytes());
  chain_tables_ = memory.allocate(InputTables::size_bytes({limits.lanes, limits.lanes, limits.lanes}, 0));
  source_rows_ = memory.allocate(sizeof(int32_t) * limits.lanes);
  chain_drawn_ = memory.allocate(sizeof(Drawn) * limits.lanes);
  chain_rivals_ = memory.allocate(sizeof(Drawn) * kMaxTopLogprobs * limits.lanes);
  gathered_ = memory.allocate(sizeof(Bf16) * model.lm_head().inputs() * logit_rows_);
  logits_ = memory.allocate(sizeof(Bf16) * logits_of(model.lm_head(), 1).stride * logit_rows_);

  const LayerBytes& bytes = model.info().lane_bytes;
  memory_ = {nullptr, bytes.slot, nullptr, bytes.log_row, nullptr, bytes.page, nullptr, limits.pages_per_lane};
  model.reserve(memory, limits_.rows, limits.lanes);
  const Restoring direct(launch_, Launch::kDirect);
  const auto largest_round = [&] {
    launch_opening(largest);
    launch_trunk(largest);
    launch_draws(largest, model.info().has_mtp ? MtpWork::kDraft : MtpWork::kSkip);
    if (const int rows = std::min(logit_rows_, kMostScreenedRows); screen_ != nullptr)
      draw({limits_.rows, limits_.lanes, rows, true});
    if (model.info().has_mtp) launch_chain(largest, {0, limits.lanes}, 1);
    if (model.tower() != nullptr) model.call_largest_picture(backend_.ops);
  };
  size_bytes_ = memory.size_bytes() + backend_.ops.reserve_scratch(largest_round, parts.kind);
}

void Round::attach(LaneStore& store) {
  store_ = &store;
  memory_ = store.memory();
}

void Round::record_all(int depth) {
  if (!padded_ || !backend_.ops.can_be_recorded()) return;
  const Restoring recording(launch_, Launch::kRecord);
  for (const PassShape& shape : recorded_shapes(limits_.rows, limits_.lanes)) {
    launch_opening(shape);
    launch_trunk(shape);
    if (shape.rows > row_bucket(shape.segments + limits_.draft_rows)) continue;  // only prompts make such a pass
    record_draws(shape, depth);
    if (screen_ != nullptr && shape.draws <= kMostScreenedRows)
      record_draws({shape.rows, shape.segments, shape.draws, true}, depth);
    if (shape.rows != row_bucket(shape.segments)) continue;
    for (int steps = 1; steps < depth; ++steps) launch_chain(shape, {0, shape.segments}, steps);
  }
}

void Round::renew_adapted_passes() { backend_.device.forget(kAdaptedKey); }

void Round::record_draws(const PassShape& shape, int depth) {
  launch_draws(shape, MtpWork::kSkip);
  if (depth == 0) return;
  launch_draws(shape, MtpWork::kAbsorb);
  launch_draws(shape, MtpWork::kDraft);
}

void Round::start_trunk(std::span<const LaneWork> lanes) {
  stage(lanes);
  launch_opening(shape_);
  model_.prepare(backend_.device, segment_tokens_);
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
  model_.prepare(backend_.device, segment_tokens_);
  const Restoring direct(launch_, Launch::kDirect);
  std::vector<LaunchTime> times = backend_.device.profile([&] {
    launch_opening(shape_);
    launch_trunk(shape_);
    launch_tail();
  });
  download();
  wait();
  return times;
}

void Round::stage(std::span<const LaneWork> lanes) {
  lanes_ = lanes;
  shape_ = shape_of(lanes);
  log_part_ = 1 - log_part_;
  TableWriter writer(host_input_.data(), shape_, log_part_ * limits_.draft_rows, model_.info().index_block);
  segment_tokens_.clear();
  for (const LaneWork& work : lanes) {
    if (work.rows > 0) segment_tokens_.push_back(work.segment(writer.rows()));
    writer.add(work, log_rows_[work.lane]);
  }
  mask_rows_ = writer.masks();
  store_->flush_page_table();
  backend_.device.upload(input_.data(), host_input_.data(), writer.finish());
}

PassShape Round::shape_of(std::span<const LaneWork> lanes) const {
  PassShape live{.segments = static_cast<int>(lanes.size())};
  int drafts = 0;
  size_t adjustments = 0;
  for (const LaneWork& work : lanes) {
    live.rows += work.rows;
    live.draws += work.scored_rows + work.window();
    drafts += work.draft_count();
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
  shape.screened = screen_ != nullptr && shape.draws <= kMostScreenedRows &&
                   std::ranges::none_of(lanes, &LaneWork::needs_all_logits);
  for (const LaneWork& work : lanes) {
    shape.adapts = shape.adapts || work.adapter != kNone;
    shape.notes_routes = shape.notes_routes || work.notes_routes;
    shape.rescores = shape.rescores || (work.logprobs && work.logprobs_mode != LogprobsMode::kRaw);
  }
  return shape;
}

int Round::most_drafts(std::span<const LaneWork> lanes) {
  return std::ranges::max_element(lanes, {}, &LaneWork::max_drafts)->max_drafts;
}

void Round::upload_masks() {
  if (mask_rows_ > 0)
    backend_.device.upload(masks_.data(), host_masks_.data(), sizeof(uint32_t) * mask_words_ * mask_rows_);
}

void Round::download() {
  const bool with_top = std::ranges::any_of(lanes_, [](const LaneWork& work) { return work.top_logprobs > 0; });
  backend_.device.download(host_output_.data(), output_.data(), OutputTables::size_bytes(shape_, with_top));
}

template <typename Work>
void Round::launch(Stage stage, bool recordable, const PassShape& shape, int variant, const Work& work) {
  recordable = recordable && padded_ && backend_.ops.can_be_recorded();
  if (!recordable || launch_ == Launch::kDirect || shape.rows > kMostRecordedRows) return work();
  const auto field = [](auto value, int shift) { return static_cast<uint64_t>(value) << shift; };
  // Adapters and notes are the trunk's alone, and rescoring is the draws'.
  const uint64_t extras = stage == Stage::kDraws ? field(shape.rescores, 20)
                                                 : field(shape.notes_routes, 20) | (shape.adapts ? kAdaptedKey : 0);
  const uint64_t key = extras | field(identity_, 47) | field(stage == Stage::kDraws && shape.screened, 46) |
                       field(stage, 44) | field(shape.segments, 31) | field(shape.rows, 22) | field(variant, 0);
  if (launch_ == Launch::kRecord) return backend_.device.record(key, work);
  backend_.device.replay(key, work);
}

// The host gathers from its table while the first layers run, once that takes longer than one more launch does.
bool Round::opens_early(const PassShape& shape) const {
  constexpr int kLeastRows = 8;
  return padded_ && shape.rows >= kLeastRows && model_.info().host_table_bytes > 0;
}

void Round::launch_opening(const PassShape& shape) {
  if (!opens_early(shape)) return;
  launch(Stage::kOpening, true, shape, 0, [this, shape] { model_.open_forward(backend_.ops, batch_of(shape)); });
}

void Round::launch_trunk(const PassShape& shape) {
  launch(Stage::kTrunk, true, shape, 0, [this, shape] {
    const Batch batch = batch_of(shape);
    trunk_outputs_[shape.rows] =
        opens_early(shape) ? model_.finish_forward(backend_.ops, batch) : model_.forward(backend_.ops, batch);
  });
}

void Round::launch_tail() {
  if (most_drafts(lanes_) > 0) {
    vocabulary_.flush();
    return launch_drafting();
  }
  const bool absorbs = model_.info().has_mtp && std::ranges::any_of(lanes_, &LaneWork::absorbs);
  launch_draws(shape_, absorbs ? MtpWork::kAbsorb : MtpWork::kSkip);
}

void Round::launch_drafting() {
  launch_draws(shape_, MtpWork::kDraft);
  launch_chain(shape_, {0, shape_.segments}, most_drafts(lanes_) - 1);
}

// A pass with prompt rows launches these few ops one by one: the host is far ahead of the trunk by then.
void Round::launch_draws(const PassShape& shape, MtpWork mtp) {
  launch(Stage::kDraws, shape.draws == shape.rows, shape, static_cast<int>(mtp), [this, shape, mtp] {
    const Group all{0, shape.segments};
    draw(shape);
    accept(shape, all);
    if (mtp != MtpWork::kSkip) absorb(shape, mtp == MtpWork::kAbsorb);
    if (mtp == MtpWork::kDraft) start_chain(shape, all);
  });
}

void Round::start_chain(const PassShape& shape, Group group) {
  const Chain chain = chain_of(shape, group);
  draft(chain, model_.start_chain(backend_.ops, batch_of(shape), chain));
}

void Round::launch_chain(const PassShape& shape, Group group, int steps) {
  if (steps == 0) return;
  // A chain's tables do not depend on the trunk's rows, so the key holds its own in their place.
  const PassShape own{group.count, shape.segments};
  launch(Stage::kChain, true, own, group.first * (kMaxDrafts + 1) + steps, [this, own, group, steps] {
    const Chain chain = chain_of(own, group);
    for (int step = 0; step < steps; ++step) draft(chain, model_.step_chain(backend_.ops, chain));
  });
}

Batch Round::batch_of(const PassShape& shape) const {
  const InputTables tables(input_.data(), shape);
  return {tables.rows, tables.segments, shape.rows, shape.segments, memory_, shape.adapts, shape.notes_routes};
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
      backend_.ops.run(op::Gather{hidden, &input.draws[first].row, sizeof(Draw) / sizeof(int32_t), block});
    }
    const RowsView logits = logits_of(model_.lm_head(), count);
    const Sampling sampling{.draws = input.draws + first,
                            .rules = input.rules,
                            .rows = input.rows,
                            .adjustments = input.adjustments,
                            .masks = masks_.data<uint32_t>(),
                            .drawn = output.drawn + first,
                            .top = output.top + ptrdiff_t{first} * kMaxTopLogprobs,
                            .rescores = shape.rescores};
    if (shape.screened) {
      backend_.ops.run(op::ScreenLogits{model_.lm_head(), *screen_, sampling, block, logits});
    } else {
      backend_.ops.run(op::Linear{model_.lm_head(), block, logits});
    }
    backend_.ops.run(op::Sample{sampling, logits});
  }
}

void Round::accept(const PassShape& shape, Group group) {
  Batch batch = batch_of(shape);
  batch.segments += group.first;
  batch.segment_count = group.count;
  backend_.ops.run(op::Accept{batch, OutputTables(output_.data(), shape).drawn, chain_of(shape, group)});
}

void Round::draft(const Chain& chain, RowsView input) {
  const RowsView logits = logits_of(vocabulary_.matrix(), input.count);
  backend_.ops.run(op::Linear{vocabulary_.matrix(), input, logits});
  backend_.ops.run(op::Sample{{.draws = chain.draws,
                               .rules = chain.rules,
                               .rows = chain.batch.rows,
                               .column_tokens = vocabulary_.column_tokens(),
                               .drawn = chain_drawn_.data<Drawn>(),
                               .top = chain.rivals},
                              logits});
  backend_.ops.run(op::Extend{chain_drawn_.data<Drawn>(), chain});
}

}  // namespace lockstep
