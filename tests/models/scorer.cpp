#include "models/scorer.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/fingerprint.h"

namespace lockstep {
namespace {

constexpr int kScorerPages = 40;

}  // namespace

Scorer::Scorer(const std::string& model, Backend& backend)
    : backend_(backend), checkpoint_(model), model_(load_model(checkpoint_, backend)) {
  const ModelInfo& info = model_->info();
  Allocator allocator(backend.device);
  model_->reserve(allocator, kChunkRows, 1);
  slots_ = backend.device.allocate(info.lane_bytes.slot + 1);
  log_ = backend.device.allocate(info.lane_bytes.log_row + 1);
  pages_ = backend.device.allocate(kScorerPages * info.lane_bytes.page + 1);
  rows_ = backend.device.allocate(kChunkRows * sizeof(RowInfo));
  segment_ = backend.device.allocate(sizeof(Segment));
  logits_ = backend.device.allocate(sizeof(Bf16) * kChunkRows * round_up(info.vocabulary, kRowAlignment));
  std::vector<int32_t> table(kScorerPages);
  std::iota(table.rbegin(), table.rend(), 0);
  page_table_ = backend.device.allocate(table.size() * sizeof(int32_t));
  backend.device.upload(page_table_.data(), table.data(), page_table_.size_bytes());

  const Batch largest = upload_batch(std::vector<Token>(kChunkRows), 0, kChunkRows);
  backend.ops.reserve_scratch(
      [&] {
        const RowsView hidden = model_->forward(backend.ops, largest);
        backend.ops.run(
            op::Linear{model_->lm_head(),
                       hidden,
                       {logits_.data<Bf16>(), kChunkRows, info.vocabulary, round_up(info.vocabulary, kRowAlignment)}});
        if (info.has_mtp) model_->absorb(backend.ops, largest, false);
      },
      RunKind::kReal);
}

Batch Scorer::upload_batch(std::span<const Token> tokens, int first, int count) {
  std::vector<RowInfo> rows;
  for (int position = first; position < first + count; ++position) {
    rows.push_back({0, position, tokens[position], position + 1 < std::ssize(tokens) ? tokens[position + 1] : 0});
  }
  const Segment segment{.rows = count, .position = first, .committed_rows = count};
  backend_.device.upload(rows_.data(), rows.data(), rows.size() * sizeof(RowInfo));
  backend_.device.upload(segment_.data(), &segment, sizeof segment);
  const LayerBytes bytes = model_->info().lane_bytes;
  return {rows_.data<RowInfo>(),
          segment_.data<Segment>(),
          count,
          1,
          {slots_.data(), bytes.slot, log_.data(), bytes.log_row, pages_.data(), bytes.page,
           page_table_.data<int32_t>(), kScorerPages}};
}

RowsView Scorer::read(std::span<const Token> tokens, int first, int count, Batch& batch) {
  backend_.device.wait();
  batch = upload_batch(tokens, first, count);
  const SegmentTokens segment{tokens.first(first + count), 0, count};
  model_->prepare(backend_.device, {&segment, 1});
  return model_->forward(backend_.ops, batch);
}

std::vector<std::vector<double>> Scorer::logprobs(RowsView hidden) {
  const int vocabulary = model_->info().vocabulary;
  const RowsView logits{logits_.data<Bf16>(), hidden.count, vocabulary, round_up(vocabulary, kRowAlignment)};
  backend_.ops.run(op::Linear{model_->lm_head(), hidden, logits});
  std::vector<Bf16> values(static_cast<size_t>(logits.count) * logits.stride);
  backend_.device.download(values.data(), logits.data, values.size() * sizeof(Bf16));
  backend_.device.wait();
  std::vector<std::vector<double>> rows(logits.count, std::vector<double>(vocabulary));
  const Bf16* stored = values.data();
  for (std::vector<double>& row : rows) {
    logits_digest_.append(reinterpret_cast<const char*>(stored), vocabulary * sizeof(Bf16));
    logits_digest_ = sha256_hex(logits_digest_);
    double sum = 0;
    for (int token = 0; token < vocabulary; ++token) sum += std::exp(row[token] = to_float(stored[token]));
    const double normalizer = std::log(sum);
    for (double& value : row) value -= normalizer;
    stored += logits.stride;
  }
  return rows;
}

Scores Scorer::score(std::span<const Token> tokens, std::span<const Token> guess) {
  const auto length = static_cast<int>(tokens.size());
  const auto pick = [&](RowsView hidden, int position, std::vector<double>& picked) {
    for (const std::vector<double>& row : logprobs(hidden)) {
      if (position < length) picked.push_back(row[tokens[position++]]);
    }
  };
  Scores scores;
  for (int first = 0; first < length; first += kChunkRows) {
    if (const int count = std::min(kChunkRows, static_cast<int>(guess.size()) - first); count > 0) {
      const SegmentTokens segment{guess.first(first + count), 0, count};
      model_->prepare_ahead({&segment, 1});
    }
    Batch batch;
    pick(read(tokens, first, std::min(kChunkRows, length - first), batch), first + 1, scores.trunk);
    if (model_->info().has_mtp) pick(model_->absorb(backend_.ops, batch, false), first + 2, scores.mtp);
  }
  return scores;
}

std::vector<Token> Scorer::greedy_reply(std::vector<Token> prompt, int max_tokens) {
  std::vector<Token> reply;
  for (int first = 0; std::ssize(reply) < max_tokens;) {
    const int count = std::min(kChunkRows, static_cast<int>(prompt.size()) - first);
    Batch batch;
    const RowsView hidden = read(prompt, first, count, batch);
    first += count;
    if (first < std::ssize(prompt)) continue;
    const std::vector<double> last = logprobs({hidden.row(count - 1), 1, hidden.width, hidden.stride}).front();
    reply.push_back(static_cast<Token>(std::ranges::max_element(last) - last.begin()));
    prompt.push_back(reply.back());
    if (std::ranges::count(checkpoint_.stop_ids(), reply.back()) > 0) break;
  }
  return reply;
}

std::vector<double> Scorer::score_chain(std::span<const Token> tokens, std::span<const Token> drafts) {
  const int rows = static_cast<int>(tokens.size()) - 1;
  // The first half only fills the head's pages, as a prompt chunk does.
  Batch batch;
  read(tokens, 0, rows / 2, batch);
  model_->absorb(backend_.ops, batch, true);
  read(tokens, rows / 2, rows - rows / 2, batch);
  model_->absorb(backend_.ops, batch, false);

  const int32_t last_row = batch.row_count - 1;
  const Buffer source = backend_.device.allocate(sizeof last_row);
  backend_.device.upload(source.data(), &last_row, sizeof last_row);
  Chain chain{.batch = batch, .source_rows = source.data<int32_t>()};
  chain.batch.row_count = 1;
  std::vector<double> picked = {logprobs(model_->start_chain(backend_.ops, batch, chain)).front()[drafts.front()]};
  std::vector<Token> all(tokens.begin(), tokens.end());
  for (size_t depth = 1; depth < drafts.size(); ++depth) {
    all.push_back(drafts[depth - 1]);
    chain.batch = upload_batch(all, static_cast<int>(all.size()) - 2, 1);
    picked.push_back(logprobs(model_->step_chain(backend_.ops, chain)).front()[drafts[depth]]);
  }
  return picked;
}

testing::AssertionResult within_limits(const std::vector<double>& found, const std::vector<double>& wanted,
                                       const nlohmann::json& golden, const std::string& prefix) {
  if (found.size() != wanted.size())
    return testing::AssertionFailure() << found.size() << " scores, not " << wanted.size();
  double mean = 0;
  double worst = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    mean += std::abs(found[i] - wanted[i]) / static_cast<double>(found.size());
    worst = std::max(worst, std::abs(found[i] - wanted[i]));
  }
  const double limit = golden.at(prefix + "limit");
  const double worst_limit = golden.at(prefix + "worst_limit");
  fmt::print("{}mean difference {:.4f} of {:.4f}, worst {:.4f} of {:.4f}\n", prefix, mean, limit, worst, worst_limit);
  return testing::AssertionResult(mean <= limit && worst <= worst_limit);  // a NaN spoils the mean
}

}  // namespace lockstep
