// Runs a model on one lane through the ops alone, so that its numbers are judged apart from the engine's.
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "chosen_backend.h"
#include "models/model.h"

namespace lockstep {

struct Scores {
  std::vector<double> trunk;  // [t]: the log-probability of token t + 1
  std::vector<double> mtp;    // [t]: of token t + 2; empty without a head
};

class Scorer {
 public:
  static constexpr int kChunkRows = 200;

  Scorer(const std::string& model, Backend& backend);

  [[nodiscard]] const Checkpoint& checkpoint() const { return checkpoint_; }
  [[nodiscard]] Model& model() { return *model_; }

  // With `guess`, the model is told before each chunk that those tokens will come.
  Scores score(std::span<const Token> tokens, std::span<const Token> guess = {});
  std::vector<Token> greedy_reply(std::vector<Token> prompt, int max_tokens);
  // The head's log-probabilities of `drafts`, chained from the end of `tokens`, the last of which is already drawn.
  std::vector<double> score_chain(std::span<const Token> tokens, std::span<const Token> drafts);
  // Of every logit that was computed so far.
  [[nodiscard]] const std::string& logits_digest() const { return logits_digest_; }

 private:
  // Rows first to first + count of `tokens`, as one committed segment.
  Batch upload_batch(std::span<const Token> tokens, int first, int count);
  RowsView read(std::span<const Token> tokens, int first, int count, Batch& batch);
  std::vector<std::vector<double>> logprobs(RowsView hidden);

  Backend& backend_;
  Checkpoint checkpoint_;
  std::unique_ptr<Model> model_;
  Buffer slots_, log_, pages_, page_table_, rows_, segment_, logits_;
  std::string logits_digest_;
};

// Whether the mean absolute difference and the largest are within a golden's limits. `prefix` starts their keys.
testing::AssertionResult within_limits(const std::vector<double>& found, const std::vector<double>& wanted,
                                       const nlohmann::json& golden, const std::string& prefix = "");

}  // namespace lockstep
