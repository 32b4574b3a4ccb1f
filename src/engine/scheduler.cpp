#include "engine/scheduler.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "engine/round/rehearsal.h"

namespace lockstep {
namespace {

// Records the small passes, and runs a large one so that its kernels are loaded before a request needs them.
Workspace& warm_up(Workspace& workspace, const EngineOptions& options) {
  if (!options.warm_up || !workspace.traits.records_passes) return workspace;
  const int depth = workspace.model.info().has_mtp ? options.drafts.value_or(DraftPolicy::kMostAutoDepth) : 0;
  workspace.round->record_all(depth);
  const int rows = std::min({workspace.round->limits().rows, workspace.plan.context - 1, 1024});
  if (rows > 0) Rehearsal(workspace, 1, 0, false).time({.rows = rows, .depth = std::min(depth, 1), .prompt = true});
  return workspace;
}

ScoredToken scored_token(const LaneWork& work, const LaneReport& report, int draw, Drawn drawn) {
  std::span<const Drawn> top(report.top + ptrdiff_t{draw} * kMaxTopLogprobs, work.top_logprobs);
  while (!top.empty() && top.back().token == kNone) top = top.first(top.size() - 1);
  return {drawn.token, drawn.logprob, top};
}

// Forbids the stop tokens in each row that allows something else.
void mask_stop_tokens(std::span<const Token> stop_tokens, std::span<uint32_t> masks, size_t words) {
  for (size_t first = 0; first < masks.size(); first += words) {
    const std::span<uint32_t> row = masks.subspan(first, words);
    const std::vector<uint32_t> before(row.begin(), row.end());
    for (const Token token : stop_tokens) row[token / 32] &= ~(uint32_t{1} << (token % 32));
    if (std::ranges::all_of(row, [](uint32_t word) { return word == 0; })) std::ranges::copy(before, row.begin());
  }
}

}  // namespace

Scheduler::Scheduler(Backend& backend, Model& model, const EngineOptions& options, EngineStats totals)
    : workspace_(backend, model, options),
      drafter_(warm_up(workspace_, options), options),
      seating_(workspace_, options),
      planner_(workspace_, seating_, drafter_, options),
      adapters_(workspace_),
      weights_(options.weights),
      totals_(std::move(totals)) {
  workspace_.link.take_traffic();  // of the rehearsals
  totals_.link_bytes_per_second = workspace_.link.bytes_per_second();
}

bool Scheduler::step(std::vector<SequencePtr>& ended) {
  retire(ended);
  seating_.admit();
  adapters_.tend(seating_.seated());
  seating_.tend_archive();
  seating_.grow(drafter_.lookahead());

  const Plan& plan = planner_.plan();
  if (plan.work.empty()) return planner_.ran_tower();
  Round& round = *workspace_.round;
  round.start_trunk(plan.work);
  fill_masks(plan);
  round.start_tail();
  work_ahead(plan);
  round.wait();
  const ExpertTraffic fetched = workspace_.link.take_traffic();
  totals_.experts += fetched;
  collect(plan);
  const double seconds = seconds_since(plan.start);
  planner_.observe(plan, seconds, workspace_.link.seconds(fetched));
  seating_.archive().note_pass(plan.prompt_rows, seconds);

  seating_.requeue_overruled();
  seating_.retire(ended);
  return true;
}

EngineStats Scheduler::stats() const {
  EngineStats stats = totals_;
  stats.lanes = workspace_.plan.store.lanes;
  stats.page_bytes = workspace_.model.info().lane_bytes.page;
  stats.pictures += planner_.shelf().encoded();
  seating_.describe(stats);
  return stats;
}

void Scheduler::add(SequencePtr sequence) {
  sequence->id = ++next_id_;
  seating_.enqueue(std::move(sequence));
}

std::vector<SequencePtr> Scheduler::release() {
  std::vector<SequencePtr> sequences = seating_.abandon();
  std::erase_if(sequences, [](const SequencePtr& sequence) { return sequence->told_end; });
  std::ranges::sort(sequences, {}, &Sequence::id);
  for (const SequencePtr& sequence : sequences) {
    if (sequence->key) sequence->renew_key();
  }
  return sequences;
}

void Scheduler::retire(std::vector<SequencePtr>& ended) {
  const Instant instant = now();
  for (const SequencePtr& sequence : seating_.queue()) sequence->poll(instant);
  for (const SequencePtr& sequence : seating_.seated()) sequence->poll(instant);
  seating_.retire(ended);
}

void Scheduler::fill_masks(const Plan& plan) {
  for (int index = 0; index < std::ssize(plan.work); ++index) {
    const LaneWork& work = plan.work[index];
    if (!work.masked) continue;
    Sequence& sequence = *plan.sequences[index];
    const std::span<uint32_t> masks = workspace_.round->masks(index);
    if (!sequence.ended) sequence.tell([&](Watcher& watcher) { watcher.fill_masks(work.drafts, masks); });
    if (sequence.reply_size() < sequence.request.min_tokens) {
      mask_stop_tokens(sequence.request.stop_tokens, masks, masks.size() / work.window());
    }
  }
}

// What the host can do for later rounds while the device runs this one.
void Scheduler::work_ahead(const Plan& plan) {
  upcoming_.clear();
  int first_row = 0;
  for (size_t index = 0; index < plan.work.size() && plan.prompt_rows > 0; ++index) {
    const LaneWork& work = plan.work[index];
    const Sequence& sequence = *plan.sequences[index];
    if (sequence.seat.decoding || work.rows == 0) continue;
    const int unread = sequence.size() - static_cast<int>(work.tokens.size());
    if (const int rows = std::min(unread, plan.prompt_rows - first_row); rows > 0) {
      upcoming_.push_back({std::span(sequence.tokens).first(work.tokens.size() + rows), first_row, rows});
      first_row += rows;
    }
    if (work.draws) drafter_.start(sequence);
  }
  workspace_.model.prepare_ahead(upcoming_);
}

void Scheduler::collect(const Plan& plan) {
  ++totals_.rounds;
  if (plan.prompt_rows > 0) seating_.note_progress();
  for (int index = 0; index < std::ssize(plan.work); ++index) {
    const LaneWork& work = plan.work[index];
    Sequence& sequence = *plan.sequences[index];
    Seat& seat = sequence.seat;
    seat.pending_rows = 0;
    if (work.rows == 0) continue;

    if (plan.lanes_with_rows > 1) ++sequence.outcome.shared_rounds;
    if (seat.decoding) {
      ++sequence.outcome.rounds;
    } else if (sequence.outcome.prompt_passes++ == 0) {
      totals_.prompt_tokens += sequence.prompt_size;
      totals_.cached_tokens += sequence.outcome.cached_tokens;
    }
    seat.position += work.rows - work.draft_count();
    const LaneReport report = workspace_.round->report(index);
    std::vector<WeightsSpan>& spans = sequence.outcome.weights;
    if ((work.draws || work.scored_rows > 0) && (spans.empty() || spans.back().version != weights_))
      spans.push_back({sequence.reply_size(), weights_});
    collect_scores(sequence, work, report);
    if (work.draws) collect_tokens(sequence, work, report);
    if (seat.position == sequence.final_size) sequence.end(Finish::kLength);
    if (work.draws || work.scored_rows > 0) sequence.tell([](Watcher& watcher) { watcher.on_round(); });

    // If the sequence has failed, retiring it takes these out again.
    for (const Snapshot& snapshot : work.snapshots) {
      seating_.cache().insert(sequence.key, snapshot.length, snapshot.slot, seat.pages, sequence.id);
    }
  }
}

void Scheduler::collect_scores(Sequence& sequence, const LaneWork& work, const LaneReport& report) {
  // A sequence that was set aside reads some rows twice.
  for (int row = sequence.scored - work.position(); row < work.scored_rows && work.scored_rows > 0; ++row) {
    if (report.scored[row].token == kNone) {
      sequence.end(Finish::kError, fmt::format("the logits at position {} are not finite", work.position() + row));
    }
    if (sequence.ended) return;
    ++sequence.scored;
    sequence.tell(
        [&](Watcher& watcher) { watcher.on_prompt_token(scored_token(work, report, row, report.scored[row])); });
  }
}

void Scheduler::collect_tokens(Sequence& sequence, const LaneWork& work, const LaneReport& report) {
  int gained = 0;
  int accepted = 0;
  for (; gained < std::ssize(report.drawn) && !sequence.ended; ++gained) {
    if (report.drawn[gained].token == kNone) {
      sequence.end(Finish::kError,
                   fmt::format("the logits at position {} are not finite, or allow no token", sequence.size() - 1));
      break;
    }
    sequence.seat.overruled = sequence.overrules(report.drawn[gained].token);
    if (sequence.seat.overruled) break;
    ScoredToken token = scored_token(work, report, work.scored_rows + gained, report.drawn[gained]);
    token.from_draft = gained + 1 < std::ssize(report.drawn);
    accepted += token.from_draft ? 1 : 0;
    sequence.append(token);
  }
  sequence.outcome.drafted += work.draft_count();
  sequence.outcome.accepted += accepted;
  totals_.drafted += work.draft_count();
  totals_.accepted += accepted;
  totals_.generated_tokens += gained;

  // The rows of the tokens before the last stand. A cut inside the window leaves the others unapplied.
  Seat& seat = sequence.seat;
  if (seat.overruled && gained == 0) return;
  seat.decoding = true;
  seat.position = sequence.size() - 1;
  seat.pending_rows = seating_.cache().recurrent() ? std::max(gained - 1, 0) : 0;
  drafter_.learn(sequence, gained, work, report);
}

}  // namespace lockstep
