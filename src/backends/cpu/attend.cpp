// A pass stores every row's keys, then finishes the indexer's blocks, chooses among them and attends. A task attends
// for one row and one KV head, over the keys that the row sees, in rising order and in spans of a fixed count.
//
// A page holds [kv head][position][key, value], then every position's raw indexer key, then the blocks' keys. With
// all raw keys kept, the indexer rolls back by length as the rest does.
#include <algorithm>
#include <cmath>
#include <functional>

#include "backends/cpu/ops.h"
#include "backends/cpu/simd.h"
#include "backends/cpu/vectors.h"
#include "base/error.h"

namespace lockstep {
namespace {

constexpr int kSpanKeys = 64;

class AttendPass {
 public:
  AttendPass(Workspace& work, const Attention& layer, const Batch& batch, Rows projected)
      : layer_(layer),
        batch_(batch),
        projected_(projected),
        group_(layer.query_heads / layer.kv_heads),
        indexed_(layer.index_heads > 0),
        budget_blocks_(indexed_ ? layer.index_budget / layer.index_block : 0),
        keys_column_(layer.query_heads * layer.head_width * (layer.gated ? 2 : 1)),
        index_column_(keys_column_ + 2 * layer.kv_heads * layer.head_width),
        most_blocks_(indexed_ ? batch.memory.pages_per_lane * (kPageTokens / layer.index_block) : 0),
        turns_(work.take<float>(batch.row_count, layer.rotary_width)),
        chosen_(work.take<int32_t>(batch.row_count, std::min(budget_blocks_, most_blocks_))),
        scratch_(work.take_per_thread<float>(
            std::max(group_ * (2 * layer.head_width + kSpanKeys + 2) + layer.head_width,
                     (layer.index_heads + 1) * (layer.index_width + kSpanKeys) + 2 * most_blocks_))) {}

  void store(int row, int thread) const {
    const int position = batch_.rows[row].position;
    const int width = layer_.head_width;
    float* key = scratch_[thread];
    make_turns(position, turns_[row]);
    for (int head = 0; head < layer_.kv_heads; ++head) {
      const Bf16* raw = projected_.row(row) + keys_column_ + head * width;
      Bf16* stored = key_at(row, head, position);
      widen(raw, width, key);
      norm_and_rotate(layer_.key_norm, turns_[row], width, key);
      narrow(key, width, stored);
      std::copy_n(raw + layer_.kv_heads * width, width, stored + width);
    }
    if (!indexed_) return;
    std::copy_n(projected_.row(row) + index_column_ + layer_.index_heads * layer_.index_width, layer_.index_width,
                raw_key_at(row, position));
  }

  void finish_block(int row, int thread) const {
    const int end = batch_.rows[row].position + 1;
    if (end % layer_.index_block != 0) return;
    const int start = end - layer_.index_block;
    const int width = layer_.index_width;
    float* key = scratch_[thread];
    std::fill_n(key, width, 0.0F);
    for (int position = start; position < end; ++position) {
      const Bf16* raw = raw_key_at(row, position);
      for (int at = 0; at < width; ++at) key[at] += to_float(raw[at]);
    }
    scale_all(key, width, 1 / static_cast<float>(layer_.index_block));
    make_turns(start, key + width);
    norm_and_rotate(layer_.index_key_norm, key + width, width, key);
    narrow(key, width, block_key_at(row, start / layer_.index_block));
  }

  void choose_blocks(int row, int thread) const {
    const int blocks = complete_blocks(row);
    if (blocks <= budget_blocks_) return;
    float* scores = scratch_[thread];
    float* ranked = scores + most_blocks_;
    score_blocks(row, blocks, ranked + most_blocks_, scores);
    std::copy_n(scores, blocks, ranked);
    std::nth_element(ranked, ranked + budget_blocks_ - 1, ranked + blocks, std::greater<>());
    const float least = ranked[budget_blocks_ - 1];
    auto ties = std::count(ranked, ranked + budget_blocks_, least);
    int32_t* chosen = chosen_[row];
    for (int block = 0; block < blocks; ++block) {
      if (scores[block] > least || (scores[block] == least && ties-- > 0)) *chosen++ = block;
    }
  }

  void attend(int row, int head, int thread, Bf16* out) const {
    const int width = layer_.head_width;
    const int query_step = layer_.gated ? 2 * width : width;
    const Bf16* raw = projected_.row(row) + head * group_ * query_step;
    float* queries = scratch_[thread];
    float* sums = queries + group_ * width;
    float* weights = sums + group_ * width;
    float* leads = weights + group_ * kSpanKeys;
    float* totals = leads + group_;
    float* gates = totals + group_;
    load_queries(row, raw, group_, query_step, width, layer_.query_norm, queries);
    std::fill_n(sums, group_ * width, 0.0F);
    std::fill_n(leads, group_, -HUGE_VALF);
    std::fill_n(totals, group_, 0.0F);

    const int skipped = indexed_ ? std::max(0, complete_blocks(row) - budget_blocks_) * layer_.index_block : 0;
    const int seen = batch_.rows[row].position + 1 - skipped;
    for (int first = 0; first < seen; first += kSpanKeys) {
      const int count = std::min(kSpanKeys, seen - first);
      const Bf16* keys[kSpanKeys];
      list_keys(row, head, skipped, first, count, keys);
      simd().score_keys(queries, group_, width, keys, count, weights);
      for (int own = 0; own < group_; ++own) {
        weigh_span(weights + own * count, count, leads[own], totals[own], sums + own * width);
      }
      simd().add_values(weights, group_, width, keys, width, count, sums);
    }

    for (int own = 0; own < group_; ++own) {
      float* sum = sums + own * width;
      scale_all(sum, width, 1 / totals[own]);
      if (!layer_.gated) continue;
      widen(raw + own * query_step + width, width, gates);
      simd().sigmoid(gates, width);
      for (int at = 0; at < width; ++at) sum[at] *= gates[at];
    }
    narrow(sums, group_ * width, out + head * group_ * width);
  }

 private:
  [[nodiscard]] Bf16* page_of(int row, int position) const {
    const LaneMemory& memory = batch_.memory;
    const int64_t lane = batch_.segments[batch_.rows[row].segment].lane;
    const int32_t page = memory.page_table[lane * memory.pages_per_lane + position / kPageTokens];
    return reinterpret_cast<Bf16*>(memory.pages + page * memory.page_bytes + layer_.offset.page);
  }

  [[nodiscard]] Bf16* key_at(int row, int head, int position) const {
    return page_of(row, position) + (head * kPageTokens + position % kPageTokens) * 2 * layer_.head_width;
  }

  [[nodiscard]] Bf16* index_part(int row, int position) const {
    return page_of(row, position) + layer_.kv_heads * kPageTokens * 2 * layer_.head_width;
  }

  [[nodiscard]] Bf16* raw_key_at(int row, int position) const {
    return index_part(row, position) + position % kPageTokens * layer_.index_width;
  }

  [[nodiscard]] Bf16* block_key_at(int row, int block) const {
    const int position = block * layer_.index_block;
    return index_part(row, position) + (kPageTokens + position % kPageTokens / layer_.index_block) * layer_.index_width;
  }

  [[nodiscard]] int complete_blocks(int row) const { return (batch_.rows[row].position + 1) / layer_.index_block; }

  // The cosines, then the sines.
  void make_turns(int position, float* turns) const {
    const int half = layer_.rotary_width / 2;
    for (int pair = 0; pair < half; ++pair) {
      const double angle = static_cast<float>(position) * layer_.frequencies.data<float>()[pair];
      turns[pair] = static_cast<float>(std::cos(angle)) * layer_.rotary_scale;
      turns[half + pair] = static_cast<float>(std::sin(angle)) * layer_.rotary_scale;
    }
  }

  void norm_and_rotate(const Norm& norm, const float* turns, int width, float* values) const {
    if (norm.weight) normalize(values, width, norm.weight.data<float>(), norm.epsilon);
    const int half = layer_.rotary_width / 2;
    for (int pair = 0; pair < half; ++pair) {
      const float a = values[pair];
      const float b = values[half + pair];
      values[pair] = a * turns[pair] - b * turns[half + pair];
      values[half + pair] = b * turns[pair] + a * turns[half + pair];
    }
  }

  void load_queries(int row, const Bf16* raw, int heads, int step, int width, const Norm& norm, float* queries) const {
    for (int head = 0; head < heads; ++head) {
      widen(raw + head * step, width, queries + head * width);
      norm_and_rotate(norm, turns_[row], width, queries + head * width);
    }
    round_all_to_bf16(queries, heads * width);
  }

  // A NaN counts as 0, so that the scores can be ranked. Their common factor changes no rank and is left out.
  void score_blocks(int row, int blocks, float* queries, float* scores) const {
    const int heads = layer_.index_heads;
    const int width = layer_.index_width;
    float* products = queries + heads * width;
    load_queries(row, projected_.row(row) + index_column_, heads, width, width, layer_.index_query_norm, queries);
    std::fill_n(scores, blocks, 0.0F);
    for (int first = 0; first < blocks; first += kSpanKeys) {
      const int count = std::min(kSpanKeys, blocks - first);
      const Bf16* keys[kSpanKeys];
      for (int at = 0; at < count; ++at) keys[at] = block_key_at(row, first + at);
      simd().score_keys(queries, heads, width, keys, count, products);
      for (int head = 0; head < heads; ++head) {
        for (int at = 0; at < count; ++at) scores[first + at] += std::max(0.0F, products[head * count + at]);
      }
    }
  }

  // Keys `first` to `first + count` of those that the row sees, which leave out `skipped` positions.
  void list_keys(int row, int head, int skipped, int first, int count, const Bf16** keys) const {
    const int run = skipped > 0 ? layer_.index_block : kPageTokens;
    for (int at = 0; at < count; at += run) {
      const int block = (first + at) / run;
      const int position = skipped > 0 && block < budget_blocks_ ? chosen_[row][block] * run : first + at + skipped;
      const Bf16* key = key_at(row, head, position);
      for (int next = at; next < std::min(at + run, count); ++next, key += 2 * layer_.head_width) keys[next] = key;
    }
  }

  // Turns a span's products into weights, and rescales what came before if the span holds a new largest score.
  void weigh_span(float* weights, int count, float& lead, float& total, float* sum) const {
    const float factor = 1 / std::sqrt(static_cast<float>(layer_.head_width));
    const float span_lead = *std::max_element(weights, weights + count);
    if (span_lead > lead) {
      float shrink = (lead - span_lead) * factor;
      simd().exp(&shrink, 1);
      total *= shrink;
      scale_all(sum, layer_.head_width, shrink);
      lead = span_lead;
    }
    const float subtracted = lead;
    for (int at = 0; at < count; ++at) weights[at] = (weights[at] - subtracted) * factor;
    simd().exp(weights, count);
    float span_total = 0;
    for (int at = 0; at < count; ++at) span_total += weights[at];
    total += span_total;
  }

  const Attention& layer_;
  Batch batch_;
  Rows projected_;
  int group_;  // query heads that share a KV head
  bool indexed_;
  int budget_blocks_;
  int keys_column_;
  int index_column_;
  int most_blocks_;
  Grid<float> turns_;
  Grid<int32_t> chosen_;
  Grid<float> scratch_;
};

void expect_head_width(const char* what, int width, int rotary_width) {
  if (width < 8 || width % 8 != 0) fail("attention: expected {} that is a multiple of 8, found {}", what, width);
  if (rotary_width > width || rotary_width % 2 != 0) {
    fail("attention: expected an even rotary width of at most {}, found {}", width, rotary_width);
  }
}

}  // namespace

LayerBytes cpu_layer_bytes(const Attention& layer) {
  if (layer.kv_heads < 1 || layer.query_heads % layer.kv_heads != 0) {
    fail("attention: expected query heads that are a multiple of the {} KV heads, found {}", layer.kv_heads,
         layer.query_heads);
  }
  expect_head_width("a head width", layer.head_width, layer.rotary_width);
  int elements = layer.kv_heads * kPageTokens * 2 * layer.head_width;
  if (layer.index_heads > 0) {
    expect_head_width("an indexer width", layer.index_width, layer.rotary_width);
    if (layer.index_block < 1 || kPageTokens % layer.index_block != 0 || layer.index_budget < layer.index_block) {
      fail("attention: expected an indexer block that divides {} and fits the budget of {}, found {}", kPageTokens,
           layer.index_budget, layer.index_block);
    }
    elements += (kPageTokens + kPageTokens / layer.index_block) * layer.index_width;
  }
  return {0, 0, whole_layer_bytes(elements * sizeof(Bf16))};
}

void cpu_attend(Workspace& work, const Attention& layer, const Batch& batch, Rows projected, Rows out) {
  const AttendPass pass(work, layer, batch, projected);
  if (work.reserving) return;

  const auto for_live_rows = [&](int tasks_a_row, int64_t cycles, const auto& step) {
    work.pool.run(batch.row_count * tasks_a_row, cycles, [&](int task, int thread) {
      if (batch.rows[task / tasks_a_row].segment != kNone) step(task / tasks_a_row, task % tasks_a_row, thread);
    });
  };
  int64_t context = 1;
  for (int row = 0; row < batch.row_count; ++row) context = std::max<int64_t>(context, batch.rows[row].position);

  for_live_rows(1, 4000, [&](int row, int /*task*/, int thread) { pass.store(row, thread); });
  if (layer.index_heads > 0) {
    for_live_rows(1, 1000, [&](int row, int /*task*/, int thread) { pass.finish_block(row, thread); });
  }
  if (out.empty()) return;
  if (layer.index_heads > 0) {
    for_live_rows(1, 20 * context, [&](int row, int /*task*/, int thread) { pass.choose_blocks(row, thread); });
  }
  for_live_rows(layer.kv_heads, context * out.width / layer.kv_heads / 4 + 1000,
                [&](int row, int head, int thread) { pass.attend(row, head, thread, out.row(row)); });
}

}  // namespace lockstep
