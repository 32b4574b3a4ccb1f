#include "engine/drafts/drafter.h"

#include <algorithm>

namespace lockstep {
namespace {

constexpr int kPromptTokensSeen = 2048;  // of a prompt's end, for the draft vocabulary

int page_room(const Sequence& sequence) { return static_cast<int>(sequence.seat.pages.size()) * kPageTokens; }

// How many drafts could still be used, if the lane gains a single token; and its pages must hold the chain's rows.
int useful_drafts(const Sequence& sequence, const LaneWork& work) {
  if (!work.draws || !sequence.request.draft) return 0;
  const int rows_end = work.position() + work.rows;
  return std::max(std::min(sequence.final_size - sequence.size() - 2, page_room(sequence) - rows_end + 1), 0);
}

}  // namespace

Drafter::Drafter(Workspace& workspace, const EngineOptions& options)
    : workspace_(workspace),
      policy_(options.drafts, workspace.model.info().has_mtp, workspace.round->limits().draft_rows,
              options.drafts ? RoundCost() : RoundCost::measure(workspace)),
      window_drafts_(window_drafts(options)),
      confidence_(options.confidence.value_or(0)),
      lanes_(workspace.plan.store.lanes) {}

void Drafter::choose_windows(std::span<Sequence* const> decoding, int prompt_rows) {
  drafting_.clear();
  for (const Sequence* sequence : decoding) {
    LaneDrafts& drafts = lanes_[sequence->seat.lane];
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
  policy_.expect_prompt_rows(prompt_rows);
  policy_.fill_windows(drafting_, static_cast<int>(decoding.size() - drafting_.size()));

  int spare_rows = workspace_.round->limits().draft_rows;
  for (Sequence* sequence : decoding) {
    if (sequence->request.draft) let_watcher_edit(*sequence, spare_rows);
  }
}

void Drafter::let_watcher_edit(Sequence& sequence, int& spare_rows) {
  LaneDrafts& drafts = lanes_[sequence.seat.lane];
  std::vector<Token>& window = drafts.window;
  const auto trim = [&](size_t most) { window.resize(std::min(window.size(), most)); };
  sequence.tell([&](Watcher& watcher) { watcher.replace_drafts(window); });
  const int vocabulary = workspace_.model.info().vocabulary;
  trim(std::ranges::find_if(window, [&](Token token) { return token < 0 || token >= vocabulary; }) - window.begin());
  trim(std::min(drafts.limit, spare_rows));
  // A copy from the context may run on into a picture's tokens, which no reply holds.
  for (const PlacedPicture& placed : sequence.request.pictures)
    trim(std::ranges::find(window, sequence.tokens[placed.first]) - window.begin());
  if (sequence.request.constrained && !window.empty()) {
    sequence.tell([&](Watcher& watcher) { trim(watcher.allowed_drafts(window)); });
  }
  spare_rows -= static_cast<int>(window.size());
}

void Drafter::add_mtp_work(Plan& plan, int prompt_rows) {
  int lanes = 0;
  for (size_t index = 0; index < plan.work.size(); ++index) {
    lanes += useful_drafts(*plan.sequences[index], plan.work[index]) > 0 ? 1 : 0;
  }
  policy_.expect_prompt_rows(prompt_rows);
  const int depth = policy_.mtp_depth(lanes, plan.lanes_with_rows - lanes);
  const bool wanted = policy_.mtp_is_wanted(plan.rows);
  plan.mtp_depth = 0;
  for (size_t index = 0; index < plan.work.size(); ++index) {
    LaneWork& work = plan.work[index];
    const Sequence& sequence = *plan.sequences[index];
    work.max_drafts = std::min(depth, useful_drafts(sequence, work));
    work.confidence = confidence_;
    // Every prompt is absorbed, since the cache may hand its pages to a request that drafts.
    const bool is_prompt = !sequence.seat.decoding && window_drafts_ > 0;
    work.absorbs = work.rows > 0 && (is_prompt || (wanted && sequence.request.draft));
    plan.mtp_depth = std::max(plan.mtp_depth, work.max_drafts);
  }
}

void Drafter::start(const Sequence& sequence) {
  LaneDrafts& drafts = lanes_[sequence.seat.lane] = {};
  if (!sequence.request.draft) return;
  drafts.finder.index(sequence.tokens);
  workspace_.vocabulary.see(std::span(sequence.tokens).last(std::min(sequence.size(), kPromptTokensSeen)));
}

void Drafter::learn(const Sequence& sequence, int gained, const LaneWork& work, const LaneReport& report) {
  LaneDrafts& drafts = lanes_[sequence.seat.lane];
  if (sequence.ended) drafts.finder = {};
  if (!sequence.request.draft || sequence.ended) return;
  const std::span<const Token> tokens = std::span(sequence.tokens).last(gained);
  workspace_.vocabulary.see(tokens);
  policy_.learn(drafts, tokens);
  policy_.take_chain(drafts, work.max_drafts, report.drafts, report.draft_leads);
}

void Drafter::observe(const Plan& plan, double seconds, double fetch_seconds) {
  if (plan.prompt_rows == 0)
    policy_.cost().observe(plan.lanes_with_rows, plan.rows, plan.mtp_depth, seconds, fetch_seconds);
}

}  // namespace lockstep
