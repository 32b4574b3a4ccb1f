#include "engine/planner.h"

#include <algorithm>

namespace lockstep {
namespace {

// Until it draws, or until it reaches the prefix that a queued request waits for.
int rows_until_useful(const Sequence* sequence) {
  const Seat& seat = sequence->seat;
  return (seat.awaited > seat.position ? seat.awaited : sequence->size()) - seat.position;
}

}  // namespace

Planner::Planner(Workspace& workspace, Seating& seating, Drafter& drafter, const EngineOptions& options)
    : workspace_(workspace),
      seating_(seating),
      drafter_(drafter),
      prompt_chunk_(options.prompt_chunk > 0 ? options.prompt_chunk : workspace.round->limits().rows),
      pace_(workspace.traits.least_paced_rows, static_cast<bool>(workspace.link)),
      shelf_(workspace) {}

const Plan& Planner::plan() {
  plan_.work.clear();
  plan_.sequences.clear();
  plan_.rows = plan_.prompt_rows = plan_.lanes_with_rows = 0;
  sort_lanes();
  run_tower();
  plan_.start = now();
  drafter_.choose_windows(decoding_, paced_prompt_rows());
  for (Sequence* sequence : decoding_) add_window(*sequence);
  share_prompt_rows(prompt_budget());
  drafter_.add_mtp_work(plan_, paced_prompt_rows());
  return plan_;
}

void Planner::observe(const Plan& plan, double seconds, double fetch_seconds) {
  if (plan.rows == 0) return;
  pace_.observe(plan.prompt_rows, seconds);
  drafter_.observe(plan, seconds, fetch_seconds);
}

// A lane that sits the round out must still apply its pending rows, before their log is overwritten.
void Planner::sort_lanes() {
  decoding_.clear();
  reading_.clear();
  const std::vector<SequencePtr>& seated = seating_.seated();
  const size_t table = workspace_.round->most_adjustments();
  const auto vocabulary = static_cast<size_t>(workspace_.model.info().vocabulary);
  size_t adjustments = 0;
  bool crowded = false;
  for (size_t index = 0; index < seated.size(); ++index) {
    Sequence& sequence = *seated[(index + turn_) % seated.size()];
    const size_t own = std::min(sequence.adjustments.entries().size() + drafter_.most_drafts(), vocabulary);
    const bool idle = sequence.ended || sequence.paused_since || sequence.seat.restoration;
    if (!idle && adjustments + own <= table) {
      adjustments += own;
      (sequence.seat.decoding ? decoding_ : reading_).push_back(&sequence);
      continue;
    }
    crowded = crowded || !idle;
    if (sequence.seat.pending_rows > 0) add_work(sequence, 0);
  }
  turn_ = crowded ? turn_ + 1 : 0;
}

// Beside live sequences the tower and the prompts take turns, so that a gap holds only one of them.
void Planner::run_tower() {
  const auto waits = [&](const Sequence* sequence) { return shelf_.readable_rows(*sequence) == 0; };
  const bool is_live = !decoding_.empty();
  const bool yields = is_live && ran_tower_ && !std::ranges::all_of(reading_, waits);
  ran_tower_ = !yields && shelf_.work(reading_, PromptPace::kGapSeconds / 2);
  if (is_live && ran_tower_) reading_.clear();
  std::erase_if(reading_, waits);
}

void Planner::add_window(Sequence& sequence) {
  const std::span<const Token> drafts = drafter_.window_of(sequence);
  sequence.adjustments.expect(drafts);
  add_work(sequence, 1, drafts);
}

// A pass is kept short while someone waits for its end: a live sequence, or a short prompt beside a long one.
int Planner::prompt_budget() const {
  const int most = std::min(prompt_chunk_, workspace_.round->limits().rows - plan_.rows);
  const auto [shortest, longest] = std::ranges::minmax_element(reading_, {}, rows_until_useful);
  const bool short_beside_long = !reading_.empty() && 2 * rows_until_useful(*shortest) <= pace_.rows() &&
                                 rows_until_useful(*longest) > pace_.rows();
  return decoding_.empty() && !short_beside_long ? most : std::min(most, pace_.rows(plan_.rows));
}

// Of the prompt rows that are not yet planned, how many a pass with live sequences would take.
int Planner::paced_prompt_rows() const {
  int64_t unplanned = -plan_.prompt_rows;
  for (const Sequence* sequence : reading_) unplanned += sequence->size() - sequence->seat.position;
  return static_cast<int>(
      std::min<int64_t>({unplanned, prompt_chunk_, pace_.rows(std::max(plan_.rows - plan_.prompt_rows, 1))}));
}

// The shortest prompts go first, so none waits behind a long one; the oldest always gets a share, so none starves.
void Planner::share_prompt_rows(int budget) {
  if (reading_.empty()) return;
  const auto unread_rows = [&](const Sequence& sequence) {
    const int rows = shelf_.readable_rows(sequence);
    return sequence.request.prompt_chunk > 0 ? std::min(rows, sequence.request.prompt_chunk) : rows;
  };
  const Sequence* oldest = *std::ranges::min_element(reading_, {}, &Sequence::id);
  const int reserved = std::min(ceil_div(budget, 4), unread_rows(*oldest));
  budget -= reserved;
  std::ranges::stable_sort(reading_, {}, rows_until_useful);
  for (Sequence* sequence : reading_) {
    if (sequence == oldest) budget += reserved;
    const int rows = std::min(budget, unread_rows(*sequence));
    if (rows > 0) add_chunk(*sequence, rows);
    budget -= rows;
  }
}

void Planner::add_chunk(Sequence& sequence, int rows) {
  const Seat& seat = sequence.seat;
  LaneWork& work = add_work(sequence, rows);
  const int end = seat.position + rows;
  if (end < sequence.size()) work.next_token = sequence.tokens[end];
  if (sequence.is_scoring()) work.scored_rows = std::min(end, sequence.prompt_size - 1) - seat.position;
  work.snapshots = seating_.snapshots().take_snapshots(sequence, end);
  work.shelf_rows = shelf_.places(sequence, rows);
  plan_.prompt_rows += rows;
}

LaneWork& Planner::add_work(Sequence& sequence, int rows, std::span<const Token> drafts) {
  const Seat& seat = sequence.seat;
  const int end = seat.position + rows;
  LaneWork work{.lane = seat.lane,
                .slot = seating_.slot_of(sequence),
                .tokens = std::span(sequence.tokens).first(end),
                .drafts = drafts,
                .rows = rows + static_cast<int>(drafts.size()),
                .pending_rows = seat.pending_rows,
                .draws = rows > 0 && end == sequence.size() && sequence.final_size > sequence.prompt_size,
                .pictures = sequence.request.pictures,
                .settings = sequence.request.sampling,
                .logprobs = sequence.request.logprobs,
                .top_logprobs = sequence.request.top_logprobs,
                .logprobs_mode = sequence.request.logprobs_mode,
                .adapter = seat.adapter,
                .notes_routes = sequence.request.notes_routes};
  if (work.draws) {
    work.adjustments = sequence.adjustments.entries();
    work.masked = sequence.request.constrained;
  }
  plan_.rows += work.rows;
  plan_.lanes_with_rows += rows > 0 ? 1 : 0;
  plan_.sequences.push_back(&sequence);
  return plan_.work.emplace_back(std::move(work));
}

}  // namespace lockstep
