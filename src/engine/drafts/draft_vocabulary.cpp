#include "engine/drafts/draft_vocabulary.h"

#include <algorithm>

namespace lockstep {

DraftVocabulary::DraftVocabulary(const Backend& backend, const Matrix& lm_head, int low_ids,
                                 std::span<const Token> added_tokens, RunKind kind)
    : backend_(backend), lm_head_(lm_head) {
  constexpr int kColumnStep = 128;
  const int vocabulary = lm_head.outputs();
  if (low_ids >= vocabulary) return;
  present_.resize(vocabulary);
  const auto pin = [&](Token token) {
    if (token < 0 || token >= vocabulary || present_[token]) return;
    present_[token] = true;
    tokens_.push_back(token);
  };
  for (Token token = 0; token < low_ids; ++token) pin(token);
  std::ranges::for_each(added_tokens, pin);
  ring_start_ = next_column_ = static_cast<int>(tokens_.size());
  const int columns = round_up(ring_start_ + std::max(low_ids / 8, 1), kColumnStep);
  if (columns >= vocabulary) return;

  tokens_.resize(columns, kNone);
  subset_ = backend.weights.make_subset(lm_head, columns, Fidelity::kCoarse, kind);
  if (!subset_) return;
  device_tokens_ = Allocator(backend.device, kind).allocate(columns * sizeof(Token));
  if (kind == RunKind::kDry) return;
  backend.device.upload(device_tokens_.data(), tokens_.data(), columns * sizeof(Token));
  fill(0, ring_start_);
}

void DraftVocabulary::see(std::span<const Token> tokens) {
  if (!subset_) return;
  for (const Token token : tokens) {
    if (present_[token]) continue;
    if (tokens_[next_column_] != kNone) present_[tokens_[next_column_]] = false;
    present_[token] = true;
    tokens_[next_column_] = token;
    if (++next_column_ == subset_->outputs()) next_column_ = ring_start_;
    unsent_ = std::min(unsent_ + 1, subset_->outputs() - ring_start_);
  }
}

void DraftVocabulary::flush() {
  if (unsent_ == 0) return;
  const int unwrapped = std::min(unsent_, next_column_ - ring_start_);
  fill(next_column_ - unwrapped, unwrapped);
  fill(subset_->outputs() - (unsent_ - unwrapped), unsent_ - unwrapped);
  unsent_ = 0;
}

void DraftVocabulary::fill(int first, int count) {
  if (count == 0) return;
  Token* rows = device_tokens_.data<Token>() + first;
  backend_.device.upload(rows, &tokens_[first], count * sizeof(Token));
  backend_.weights.fill_subset(*subset_, lm_head_, first, rows, count);
}

}  // namespace lockstep
