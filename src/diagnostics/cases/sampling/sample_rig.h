// Runs Backend::sample, or the slow rule, on rows that are described on the host.
#pragma once

#include <array>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "diagnostics/contract/trial.h"
#include "ops/sampler_rule.h"

namespace lockstep::contract {

struct SampleRow {
  std::string name;
  std::vector<Bf16> logits;
  SamplingSettings settings;
  int position = 0;
  std::vector<Adjustment> adjustments;
  std::vector<Token> drafts_before;
  std::vector<uint32_t> mask;  // empty for none
  Token forced = kNone;
  int top_logprobs = 0;
  bool dead = false;
};

// What was not asked for is zero.
struct SampleResult {
  Drawn drawn;
  std::array<Drawn, kMaxTopLogprobs> top;
};

// Queues ops that make logits in place of the rows' own, and returns them.
using LogitsMaker = std::function<RowsView(const Sampling&)>;

// The rows are one batch, and have one width. Writing to an output that was not asked for breaches gate 4.
std::vector<SampleResult> sample_on_backend(Trial& trial, std::span<const SampleRow> rows,
                                            const std::vector<Token>& column_tokens = {}, const LogitsMaker& make = {});
std::vector<SampleResult> sample_by_rule(ThreadPool& pool, std::span<const SampleRow> rows,
                                         const std::vector<Token>& column_tokens = {});

// The seed that gives `token` this key at this position. The key of all ones makes u = 1.
uint64_t seed_with_key(uint64_t key, int position, Token token);

}  // namespace lockstep::contract
