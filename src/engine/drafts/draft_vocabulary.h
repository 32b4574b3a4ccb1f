#pragma once

#include <span>
#include <vector>

#include "ops/backend.h"

namespace lockstep {

// The tokens that the MTP layer may draft: the low ids, the added tokens, and a ring of the others that were last seen
// in use, so that no language is shut out. A small vocabulary is used whole, and so is one whose rows cannot be copied.
class DraftVocabulary {
 public:
  DraftVocabulary(const Backend& backend, const Matrix& lm_head, int low_ids, std::span<const Token> added_tokens,
                  RunKind kind = RunKind::kReal);

  [[nodiscard]] const Matrix& matrix() const { return subset_ ? *subset_ : lm_head_; }
  // In the backend's memory; null for the whole vocabulary.
  [[nodiscard]] const Token* column_tokens() const { return device_tokens_.data<Token>(); }
  [[nodiscard]] size_t size_bytes() const { return subset_ ? subset_->size_bytes() : 0; }

  void see(std::span<const Token> tokens);
  // Queues the rows of the tokens seen since the last call.
  void flush();

 private:
  void fill(int first, int count);

  Backend backend_;
  const Matrix& lm_head_;
  MatrixPtr subset_;
  Buffer device_tokens_;
  std::vector<Token> tokens_;  // of each column
  std::vector<bool> present_;  // of each token
  int ring_start_ = 0;
  int next_column_ = 0;
  int unsent_ = 0;  // columns before next_column_, around the ring
};

}  // namespace lockstep
