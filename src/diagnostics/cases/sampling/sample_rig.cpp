#include "diagnostics/cases/sampling/sample_rig.h"

#include <algorithm>

namespace lockstep::contract {
namespace {

// The op's inputs, with a segment for each row.
struct SampleTables {
  explicit SampleTables(std::span<const SampleRow> described)
      : width(static_cast<int>(described[0].logits.size())), stride(round_up(width, kRowAlignment) + kRowAlignment) {
    for (const SampleRow& row : described) {
      logits.insert(logits.end(), row.logits.begin(), row.logits.end());
      logits.resize(logits.size() + stride - width, to_bf16(NAN));
      rows.emplace_back();
      for (const Token token : row.drafts_before) rows.push_back({.token = token});
      const auto count = [](const auto& list) { return static_cast<int32_t>(list.size()); };
      draws.push_back({row.dead ? kNone : count(rules), row.position, count(rows) - 1, count(row.drafts_before),
                       row.forced, row.mask.empty() ? kNone : count(masks) / ceil_div(width, 32), row.top_logprobs});
      rules.push_back({row.settings, count(adjustments), count(row.adjustments)});
      adjustments.insert(adjustments.end(), row.adjustments.begin(), row.adjustments.end());
      masks.insert(masks.end(), row.mask.begin(), row.mask.end());
    }
  }

  int width;
  int stride;
  std::vector<Bf16> logits;
  std::vector<RowInfo> rows;
  std::vector<Draw> draws;
  std::vector<LaneRule> rules;
  std::vector<Adjustment> adjustments;
  std::vector<uint32_t> masks;
};

std::vector<SampleResult> asked_results(std::span<const SampleRow> rows, std::span<const Drawn> drawn,
                                        std::span<const Drawn> top) {
  std::vector<SampleResult> results(rows.size());
  for (size_t row = 0; row < rows.size(); ++row) {
    if (rows[row].dead) continue;
    results[row].drawn = drawn[row];
    std::copy_n(&top[row * kMaxTopLogprobs], rows[row].top_logprobs, results[row].top.begin());
  }
  return results;
}

uint64_t unmix_bits(uint64_t x) {
  const auto unshift = [](uint64_t value, int bits) { return value ^ (value >> bits) ^ (value >> (2 * bits)); };
  x = unshift(x, 31) * 0x319642B2D24D8EC3ULL;  // the inverses of mix_bits' factors
  return unshift(unshift(x, 27) * 0x96DE1B173F119089ULL, 30);
}

}  // namespace

std::vector<SampleResult> sample_on_backend(Trial& trial, std::span<const SampleRow> rows,
                                            const std::vector<Token>& column_tokens, const LogitsMaker& make) {
  const SampleTables tables(rows);
  const std::array inputs = {guarded(trial, "logits", tables.logits), guarded(trial, "draws", tables.draws),
                             guarded(trial, "rules", tables.rules),   guarded(trial, "rows", tables.rows),
                             guarded(trial, "masks", tables.masks),   guarded(trial, "adjustments", tables.adjustments),
                             guarded(trial, "tokens", column_tokens)};
  const auto& [logits, draws, rules, batch_rows, masks, adjustments, tokens] = inputs;
  const GuardedBytes drawn(trial, "drawn", rows.size() * sizeof(Drawn));
  const GuardedBytes top(trial, "top", rows.size() * kMaxTopLogprobs * sizeof(Drawn));
  const Sampling sampling{draws.data<Draw>(),
                          rules.data<LaneRule>(),
                          batch_rows.data<RowInfo>(),
                          tables.adjustments.empty() ? nullptr : adjustments.data<Adjustment>(),
                          tables.masks.empty() ? nullptr : masks.data<uint32_t>(),
                          column_tokens.empty() ? nullptr : tokens.data<Token>(),
                          drawn.data<Drawn>(),
                          top.data<Drawn>()};
  const RowsView view{logits.data<Bf16>(), static_cast<int>(rows.size()), tables.width, tables.stride};
  trial.launch([&] { trial.backend.ops.run(op::Sample{sampling, make ? make(sampling) : view}); });
  for (const GuardedBytes& input : inputs) input.expect_unchanged();

  const std::vector<Drawn> all_drawn = drawn.read<Drawn>();
  const std::vector<Drawn> all_top = top.read<Drawn>();
  const auto untouched = [&](std::span<const Drawn> entries) {
    return std::ranges::all_of(std::as_bytes(entries), [&](std::byte byte) { return byte == std::byte{trial.dirt}; });
  };
  for (size_t row = 0; row < rows.size(); ++row) {
    const int asked = rows[row].dead ? 0 : rows[row].top_logprobs;
    if ((rows[row].dead && !untouched({&all_drawn[row], 1})) ||
        !untouched(std::span(all_top).subspan(row * kMaxTopLogprobs + asked, kMaxTopLogprobs - asked))) {
      trial.breach(Gate::kBounds, "{}: a result that was not asked for was written", rows[row].name);
    }
  }
  return asked_results(rows, all_drawn, all_top);
}

std::vector<SampleResult> sample_by_rule(ThreadPool& pool, std::span<const SampleRow> rows,
                                         const std::vector<Token>& column_tokens) {
  SampleTables tables(rows);
  std::vector<Drawn> drawn(rows.size());
  std::vector<Drawn> top(rows.size() * kMaxTopLogprobs);
  const Sampling sampling{tables.draws.data(), tables.rules.data(),
                          tables.rows.data(),  tables.adjustments.data(),
                          tables.masks.data(), column_tokens.empty() ? nullptr : column_tokens.data(),
                          drawn.data(),        top.data()};
  const RowsView view{tables.logits.data(), static_cast<int>(rows.size()), tables.width, tables.stride};
  pool.run(view.count, int64_t{500} * view.width, [&](int row, int /*thread*/) { sample_slowly(sampling, view, row); });
  return asked_results(rows, drawn, top);
}

uint64_t seed_with_key(uint64_t key, int position, Token token) {
  const uint64_t mixed = unmix_bits(unmix_bits(key) ^ static_cast<uint32_t>(token));
  return unmix_bits(mixed ^ (static_cast<uint64_t>(position) * 0xD1B54A32D192ED03ULL)) - 0x9E3779B97F4A7C15ULL;
}

}  // namespace lockstep::contract
