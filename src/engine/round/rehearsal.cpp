#include "engine/round/rehearsal.h"

#include <algorithm>

#include "base/error.h"
#include "engine/clock.h"
#include "ops/sampler_rule.h"

namespace lockstep {

Rehearsal::Rehearsal(Workspace& workspace, int lanes, int context, bool read_context)
    : workspace_(workspace), context_(context), tokens_(lanes), mapped_pages_(lanes) {
  const RoundLimits& limits = workspace.round->limits();
  if (lanes > limits.lanes) fail("{} lanes are more than --parallel {}", lanes, limits.lanes);
  std::vector<LaneWork> first_rows;
  for (int lane = 0; lane < lanes && context > 0; ++lane) {
    map_pages(lane, context);
    tokens_[lane].resize(context);
    randomize(tokens_[lane]);
    const std::span<const Token> tokens = tokens_[lane];
    if (!read_context) first_rows.push_back({.lane = lane, .slot = lane, .tokens = tokens.first(1), .rows = 1});
    for (int position = 0; read_context && position < context; position += limits.rows) {
      const int rows = std::min(limits.rows, context - position);
      const LaneWork chunk{
          .lane = lane, .slot = lane, .tokens = tokens.first(position + rows), .rows = rows, .absorbs = true};
      workspace.round->run({&chunk, 1});
    }
  }
  // A row at position 0 starts its slot from zeros, whatever it held.
  if (!first_rows.empty()) workspace.round->run(first_rows);
}

std::span<const LaneWork> Rehearsal::next(const RehearsalShape& shape) {
  if (shape.lanes > std::ssize(tokens_) || shape.rows < shape.lanes) {
    fail("expected up to {} lanes with a row each, found {} lanes and {} rows", tokens_.size(), shape.lanes,
         shape.rows);
  }
  const int depth = workspace_.model.info().has_mtp ? shape.depth : 0;
  work_.resize(shape.lanes);
  for (int lane = 0; lane < shape.lanes; ++lane) {
    const int rows = (shape.rows + lane) / shape.lanes;
    const int drafts = shape.prompt ? 0 : rows - 1;
    const int kept = std::min(ceil_div(work_[lane].draft_count(), 2), context_);
    map_pages(lane, context_ + rows + depth);
    tokens_[lane].resize(context_ + rows);
    randomize(std::span(tokens_[lane]).last(rows));
    work_[lane] = {.lane = lane,
                   .slot = lane,
                   .tokens = std::span(tokens_[lane]).first(context_ + rows - drafts),
                   .drafts = std::span(tokens_[lane]).last(drafts),
                   .rows = rows,
                   .pending_rows = kept,
                   .draws = true,
                   .settings = shape.settings,
                   .logprobs = false,
                   .absorbs = shape.prompt,
                   .max_drafts = depth};
    work_[lane].settings.seed += lane;
  }
  return work_;
}

double Rehearsal::time(const RehearsalShape& shape) {
  const std::span<const LaneWork> work = next(shape);
  const Instant start = now();
  workspace_.round->run(work);
  return seconds_since(start);
}

void Rehearsal::map_pages(int lane, int tokens) {
  if (tokens > workspace_.plan.context) {
    fail("{} positions are more than the context of {}", tokens, workspace_.plan.context);
  }
  const int pool = workspace_.store.sizes().pages;
  for (int& index = mapped_pages_[lane]; index < pages_for(tokens); ++index, ++next_page_) {
    if (next_page_ < pool) workspace_.store.clear_page(next_page_);
    workspace_.store.map_page(lane, index, next_page_ % pool);
  }
}

void Rehearsal::randomize(std::span<Token> tokens) {
  for (Token& token : tokens) token = static_cast<Token>(mix_bits(++counter_) % workspace_.model.info().vocabulary);
}

}  // namespace lockstep
