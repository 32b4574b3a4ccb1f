// The bookkeeping of `accept` and `extend` for one segment, shared by the backends.
#pragma once

#include <cmath>

#include "ops/sampler_rule.h"

namespace lockstep {

inline constexpr int kDraftRivals = 4;

// How clearly a draft won, from 0 to 1: its probability once the lane's noise is added to the logits. The trunk draws
// with the same noise, so this tells the chance that the draft is kept, where its own probability would not. Only the
// likeliest `rivals` get their noise. Without any, as in a greedy lane, it is the probability.
LOCKSTEP_HOST_DEVICE inline float lead_of(Drawn draft, const Drawn* rivals, const Draw& draw,
                                          const SamplingSettings& settings) {
  if (draw.top_logprobs == 0) return expf(draft.logprob);
  const uint64_t position = position_key(settings.seed, draw.position);
  const auto score = [&](Drawn drawn) {
    const float uniform = (static_cast<float>(token_key(position, drawn.token) >> 41) + 0.5F) * 0x1p-23F;
    return drawn.logprob - static_cast<float>(settings.temperature) * logf(-logf(uniform));
  };
  const float own = score(draft);
  float rest = 1 - expf(draft.logprob);
  float total = 1;
  for (int rank = 0; rank < kDraftRivals; ++rank) {
    if (rivals[rank].token == kNone || rivals[rank].token == draft.token) continue;
    rest -= expf(rivals[rank].logprob);
    total += expf(fminf(score(rivals[rank]) - own, 0));  // a higher one was cut by top_p or min_p
  }
  return 1 / (total + (rest > 0 ? rest * expf(-own) : 0));
}

LOCKSTEP_HOST_DEVICE inline void end_chain(const Chain& chain, int index) {
  chain.batch.rows[index] = RowInfo{};
  chain.batch.segments[index].rows = 0;
  chain.draws[index] = Draw{};
}

// Keeps drafts while each equals the draw before it. The batch becomes the MTP layer's: kept rows learn their next
// token and the others die. The chain's row stands for the last kept one until `extend_segment` moves it on.
LOCKSTEP_HOST_DEVICE inline void accept_segment(const Batch& batch, const Drawn* drawn, const Chain& chain, int index) {
  const Segment segment = batch.segments[index];
  const LaneRule& rule = chain.rules[index];
  const int window = segment.first_row + segment.rows - rule.draws;
  int kept = 0;
  bool failed = false;
  while (kept < rule.draws) {
    const Token token = drawn[rule.first_draw + kept].token;
    failed = token == kNone;
    batch.rows[window + kept].next_token = failed ? 0 : token;
    ++kept;
    if (kept < rule.draws && batch.rows[window + kept].token != token) break;
  }
  for (int row = kept; row < rule.draws; ++row) batch.rows[window + row].segment = kNone;
  batch.segments[index].rows = segment.rows - (rule.draws - kept);

  LaneResult& result = chain.results[index];
  result.tokens = kept;
  result.drafts = 0;
  result.confidence = 1;
  chain.batch.segments[index] = Segment{segment.lane, segment.slot, index, 1};
  chain.source_rows[index] = 0;
  if (kept == 0 || failed || rule.max_drafts == 0) return end_chain(chain, index);
  const int position = batch.rows[window + kept - 1].position;
  chain.source_rows[index] = window + kept - 1;
  chain.batch.segments[index].position = position;
  const Shift shift = batch.rows[window + kept - 1].shift;
  chain.batch.rows[index] = RowInfo{.segment = index, .position = position, .shift = shift, .block_shift = shift};
  chain.draws[index] = Draw{index, position + 2, index};
  if (chain.rivals != nullptr && !is_greedy(rule.settings)) chain.draws[index].top_logprobs = kDraftRivals;
}

// Takes the draft that the MTP layer just drew, and sets the chain's row up for the next one.
LOCKSTEP_HOST_DEVICE inline void extend_segment(const Drawn* drawn, const Chain& chain, int index) {
  if (chain.draws[index].segment == kNone) return;
  const Drawn draft = drawn[index];
  LaneResult& result = chain.results[index];
  const float confidence = result.confidence * expf(draft.logprob);
  if (draft.token == kNone || confidence < chain.rules[index].confidence) return end_chain(chain, index);
  result.confidence = confidence;
  result.draft_tokens[result.drafts] = draft.token;
  result.draft_logprobs[result.drafts] = draft.logprob;
  const Drawn* rivals = chain.rivals == nullptr ? nullptr : chain.rivals + ptrdiff_t{index} * kMaxTopLogprobs;
  result.draft_leads[result.drafts] = lead_of(draft, rivals, chain.draws[index], chain.rules[index].settings);
  if (++result.drafts == chain.rules[index].max_drafts) return end_chain(chain, index);
  chain.batch.rows[index].next_token = draft.token;
  ++chain.batch.rows[index].position;
  ++chain.batch.segments[index].position;
  ++chain.draws[index].position;
}

}  // namespace lockstep
