#include "engine/planner.h"

#include <algorithm>

namespace lockstep {
namespace {

int page_room(const Sequence& sequence) { return static_cast<int>(sequence.seat.pages.size()) * kPageTokens; }

int unread_rows(const Sequence& sequence) {
  const int unread = sequence.size() - sequence.seat.position;
  return sequence.request.prompt_chunk > 0 ? std::min(unread, sequence.request.prompt_chunk) : unread;
}

// Until it draws, or until it reaches the prefix that a queued request waits for.
int rows_until_useful(const Sequence* sequence) {
  const Seat& seat = sequence->seat;
  return (seat.awaited > seat.position ? seat.awaited : sequence->size()) - seat.position;
}

}  // namespace

Planner::Planner(Workspace& workspace, Seating& seating, DraftPolicy& policy, const EngineOptions& options)
    : workspace_(workspace),
      seating_(seating),
      policy_(policy),
      window_drafts_(window_drafts(options)),
      prompt_chunk_(options.prompt_chunk > 0 ? options.prompt_chunk : workspace.round->limits().rows),
      confidence_(options.confidence.value_or(0)),
      pace_(workspace.on_host ? 32 : 512),
      snapshots_(workspace.plan.store.lanes) {}

const Plan& Planner::plan() {
  plan_.work.clear();
  plan_.sequences.clear();
  plan_.rows = plan_.prompt_rows = plan_.lanes_with_rows = 0;
  sort_lanes();
  choose_drafts();
  for (Sequence* sequence : decoding_) add_window(*sequence);
  share_prompt_rows(prompt_budget());
  add_mtp_work();
  return plan_;
}

void Planner::observe(const Plan& plan, double seconds) {
  if (plan.rows == 0) return;
  pace_.observe(plan.prompt_rows, seconds);
  if (plan.prompt_rows == 0) policy_.cost().observe(plan.lanes_with_rows, plan.rows, plan.mtp_depth, seconds);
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
    const size_t own = std::min(sequence.adjustments.entries().size() + window_drafts_, vocabulary);
    const bool idle = sequence.ended || sequence.paused_since;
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

void Planner::choose_drafts() {
  drafting_.clear();
  for (Sequence* sequence : decoding_) {
    LaneDrafts& drafts = sequence->drafts;
    drafts.window.clear();
    if (!sequence->request.draft || window_drafts_ == 0) continue;
    drafts.limit = std::min(
        {window_drafts_, sequence->final_size - sequence->size() - 1, page_room(*sequence) - sequence->size()});
    // All of a window's rows draw under one list of banned tokens.
    const int banned = sequence->request.min_tokens - sequence->reply_size();
    if (banned > 0) drafts.limit = std::min(drafts.limit, banned - 1);
    policy_.look_for_copy(drafts, sequence->tokens);
    drafting_.push_back(&drafts);
  }
  if (drafting_.empty()) return;
  policy_.expect_prompt_rows(paced_prompt_rows());
  policy_.fill_windows(drafting_, static_cast<int>(decoding_.size() - drafting_.size()));

  int spare_rows = workspace_.round->limits().draft_rows;
  for (Sequence* sequence : decoding_) {
    if (sequence->request.draft) let_watcher_edit(*sequence, spare_rows);
  }
}

void Planner::let_watcher_edit(Sequence& sequence, int& spare_rows) const {
  std::vector<Token>& window = sequence.drafts.window;
  const auto trim = [&](size_t most) { window.resize(std::min(window.size(), most)); };
  sequence.tell([&](Watcher& watcher) { watcher.replace_drafts(window); });
  const int vocabulary = workspace_.model.info().vocabulary;
  trim(std::ranges::find_if(window, [&](Token token) { return token < 0 || token >= vocabulary; }) - window.begin());
  trim(std::min(sequence.drafts.limit, spare_rows));
  if (sequence.request.constrained && !window.empty()) {
    sequence.tell([&](Watcher& watcher) { trim(watcher.allowed_drafts(window)); });
  }
  spare_rows -= static_cast<int>(window.size());
}

void Planner::add_window(Sequence& sequence) {
  const std::vector<Token>& window = sequence.drafts.window;
  sequence.adjustments.expect(window);
  sequence.tokens.insert(sequence.tokens.end(), window.begin(), window.end());
  LaneWork& work = add_work(sequence, static_cast<int>(window.size()) + 1);
  work.drafts = work.rows - 1;
}

// A pass is kept short while someone waits for its end: a live sequence, or a short prompt beside a long one.
int Planner::prompt_budget() const {
  const int most = std::min(prompt_chunk_, workspace_.round->limits().rows - plan_.rows);
  const auto [shortest, longest] = std::ranges::minmax_element(reading_, {}, rows_until_useful);
  const bool short_beside_long = !reading_.empty() && 2 * rows_until_useful(*shortest) <= pace_.rows() &&
                                 rows_until_useful(*longest) > pace_.rows();
  return decoding_.empty() && !short_beside_long ? most : std::min(most, pace_.rows());
}

// Of the prompt rows that are not yet planned, how many a pass with live sequences would take.
int Planner::paced_prompt_rows() const {
  int64_t unplanned = -plan_.prompt_rows;
  for (const Sequence* sequence : reading_) unplanned += sequence->size() - sequence->seat.position;
  return static_cast<int>(std::min<int64_t>({unplanned, prompt_chunk_, pace_.rows()}));
}

// The shortest prompts go first, so none waits behind a long one; the oldest always gets a share, so none starves.
void Planner::share_prompt_rows(int budget) {
  if (reading_.empty()) return;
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
  Seat& seat = sequence.seat;
  LaneWork& work = add_work(sequence, rows);
  const int end = seat.position + rows;
  if (end < sequence.size()) work.next_token = sequence.tokens[end];
  if (sequence.is_scoring()) work.scored_rows = std::min(end, sequence.prompt_size - 1) - seat.position;
  work.absorbs = window_drafts_ > 0;
  plan_.prompt_rows += rows;

  // Where slots are few, the longest prefixes get them.
  std::vector<Snapshot>& snapshots = snapshots_[seat.lane];
  snapshots.clear();
  PromptCache& cache = seating_.cache();
  const auto beyond = std::ranges::upper_bound(seat.marks, end);
  for (auto mark = std::make_reverse_iterator(beyond); mark != seat.marks.rend(); ++mark) {
    if (!cache.can_keep(*mark) || cache.has(*sequence.key, *mark)) continue;
    const int slot = cache.recurrent() ? cache.take_slot() : kNone;
    if (slot != kNone || !cache.recurrent()) snapshots.insert(snapshots.begin(), {*mark, slot});
  }
  seat.marks.erase(seat.marks.begin(), beyond);
  work.snapshots = snapshots;
}

void Planner::add_mtp_work() {
  // How many drafts could still be used, if the lane gains a single token; and its pages must hold the chain's rows.
  const auto useful_drafts = [&](size_t index) {
    const LaneWork& work = plan_.work[index];
    const Sequence& sequence = *plan_.sequences[index];
    if (!work.draws || !sequence.request.draft) return 0;
    const auto rows_end = static_cast<int>(work.tokens.size());
    return std::max(std::min(sequence.final_size - (rows_end - work.drafts) - 2, page_room(sequence) - rows_end + 1),
                    0);
  };
  int lanes = 0;
  for (size_t index = 0; index < plan_.work.size(); ++index) lanes += useful_drafts(index) > 0 ? 1 : 0;
  policy_.expect_prompt_rows(paced_prompt_rows());
  const int depth = policy_.mtp_depth(lanes, plan_.lanes_with_rows - lanes);
  const bool wanted = policy_.mtp_is_wanted(plan_.rows);
  plan_.mtp_depth = 0;
  for (size_t index = 0; index < plan_.work.size(); ++index) {
    LaneWork& work = plan_.work[index];
    work.max_drafts = std::min(depth, useful_drafts(index));
    work.confidence = confidence_;
    work.absorbs = work.absorbs || (wanted && work.rows > 0 && plan_.sequences[index]->request.draft);
    plan_.mtp_depth = std::max(plan_.mtp_depth, work.max_drafts);
  }
}

LaneWork& Planner::add_work(Sequence& sequence, int rows) {
  const Seat& seat = sequence.seat;
  const int end = seat.position + rows;
  LaneWork work{.lane = seat.lane,
                .slot = seating_.slot_of(sequence),
                .tokens = std::span(sequence.tokens).first(end),
                .rows = rows,
                .pending_rows = seat.pending_rows,
                .draws = rows > 0 && end == sequence.size() && sequence.final_size > sequence.prompt_size,
                .settings = sequence.request.sampling,
                .top_logprobs = sequence.request.top_logprobs};
  if (work.draws) {
    work.adjustments = sequence.adjustments.entries();
    work.masked = sequence.request.constrained;
  }
  plan_.rows += rows;
  plan_.lanes_with_rows += rows > 0 ? 1 : 0;
  plan_.sequences.push_back(&sequence);
  return plan_.work.emplace_back(work);
}

}  // namespace lockstep
