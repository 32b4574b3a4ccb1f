// A pass stores every row's keys, then finishes the indexer's blocks, chooses among them and attends. A task attends
// for one KV head and a few neighbouring rows, over the keys that each sees, in rising order and in spans of a fixed
// count.
//
// A page holds [kv head][keys, values][position], then every position's raw indexer key, then the blocks' keys. With
// all raw keys kept, the indexer rolls back by length as the rest does. Without an indexer a span is a page, whose keys
// lie as two panels, so that scoring them is a matrix product.
#include <algorithm>
#include <cmath>
#include <functional>

#include "backends/cpu/ops/ops.h"
#include "backends/cpu/simd/simd.h"
#include "backends/cpu/simd/vectors.h"
#include "base/error.h"

namespace lockstep {
namespace {

static_assert(kSpanKeys == kPageTokens);
constexpr int kRunQueries = 24;

// Rows of one segment and one page, which attend together.
struct RowRun {
  int first = 0;
  int count = 0;
};

class AttendPass {
 public:
  AttendPass(Context& work, const Attention& layer, const Batch& batch, RowsView projected)
      : layer_(layer),
        batch_(batch),
        projected_(projected),
        group_(layer.query_heads / layer.kv_heads),
        indexed_(layer.index_heads > 0),
        budget_blocks_(indexed_ ? layer.index_budget / layer.index_block : 0),
        keys_column_(layer.query_heads * layer.head_width * (layer.gated ? 2 : 1)),
        index_column_(keys_column_ + 2 * layer.kv_heads * layer.head_width),
        most_blocks_(indexed_ ? batch.memory.pages_per_lane * (kPageTokens / layer.index_block) : 0),
        run_rows_(indexed_ ? 1 : std::max(1, kRunQueries / group_)),
        runs_(work.take<RowRun>(1, batch.row_count).data),
        turns_(work.take<float>(batch.row_count, layer.rotary_width)),
        chosen_(work.take<int32_t>(batch.row_count, std::min(budget_blocks_, most_blocks_))),
        rounded_(work.take_per_thread<Bf16>(std::max(layer.head_width, layer.index_width))),
        packed_(
            work.take<InputChunk>(work.pool.threads(), run_rows_ * group_ * ceil_div(layer.head_width, kChunkColumns))),
        scratch_(work.take_per_thread<float>(
            std::max(run_rows_ * group_ * (2 * layer.head_width + kSpanKeys + 2),
                     (layer.index_heads + 1) * (layer.index_width + kSpanKeys) + 2 * most_blocks_))) {}

  [[nodiscard]] std::span<const RowRun> list_runs() const {
    size_t count = 0;
    for (int row = 0; row < batch_.row_count; ++row) {
      const RowInfo& own = batch_.rows[row];
      if (own.segment == kNone) continue;
      const bool joins = row > 0 && batch_.rows[row - 1].segment == own.segment && own.position % kPageTokens != 0 &&
                         runs_[count - 1].count < run_rows_;
      if (!joins) runs_[count++] = {row, 0};
      ++runs_[count - 1].count;
    }
    return {runs_, count};
  }

  void store(int row, int thread) const {
    const int position = batch_.rows[row].position;
    const int width = layer_.head_width;
    float* key = scratch_[thread];
    make_turns(position, batch_.rows[row].shift, turns_[row]);
    for (int head = 0; head < layer_.kv_heads; ++head) {
      const Bf16* raw = projected_.row(row) + keys_column_ + head * width;
      widen(raw, width, key);
      norm_and_rotate(layer_.key_norm, turns_[row], width, key);
      narrow(key, width, indexed_ ? key_at(row, head, position) : rounded_[thread]);
      if (!indexed_) {
        Bf16* pairs = key_at(row, head, position / kPanelRows * kPanelRows) + position % kPanelRows * 2;
        for (int at = 0; at < width; at += 2) std::copy_n(rounded_[thread] + at, 2, pairs + at * kPanelRows);
      }
      std::copy_n(raw + layer_.kv_heads * width, width, key_at(row, head, position) + kPageTokens * width);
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
    make_turns(start, batch_.rows[row].block_shift, key + width);
    norm_and_rotate(layer_.index_key_norm, key + width, width, key);
    narrow(key, width, block_key_at(row, start / layer_.index_block));
  }

  void choose_blocks(int row, int thread) const {
    const int blocks = complete_blocks(row);
    if (blocks <= budget_blocks_) return;
    float* scores = scratch_[thread];
    float* ranked = scores + most_blocks_;
    score_blocks(row, thread, blocks, ranked + most_blocks_, scores);
    std::copy_n(scores, blocks, ranked);
    std::nth_element(ranked, ranked + budget_blocks_ - 1, ranked + blocks, std::greater<>());
    const float least = ranked[budget_blocks_ - 1];
    auto ties = std::count(ranked, ranked + budget_blocks_, least);
    int32_t* chosen = chosen_[row];
    for (int block = 0; block < blocks; ++block) {
      if (scores[block] > least || (scores[block] == least && ties-- > 0)) *chosen++ = block;
    }
  }

  [[nodiscard]] const Bf16* first_keys(RowRun run, int head) const { return key_at(run.first, head, 0); }

  // `later_keys` are those that the thread will likely need next.
  void attend(RowRun run, int head, const Bf16* later_keys, int thread, RowsView out) const {
    const int width = layer_.head_width;
    const int count = run.count * group_;
    float* weights = scratch_[thread];
    float* sums = weights + count * kSpanKeys;
    float* queries = sums + count * width;
    float* leads = queries + count * width;
    const Softmax softmax{weights, leads, leads + count, sums, width};
    const PackedInputs packed{packed_[thread], count};
    for (int query = 0; query < count; ++query) {
      const int row = run.first + query / group_;
      load_query(row, thread, raw_query(row, head, query % group_), width, layer_.query_norm, queries + query * width);
      if (!indexed_) simd().pack_input(rounded_[thread], width, false, packed.from(query));
    }
    std::fill_n(sums, count * width, 0.0F);
    std::fill_n(softmax.leads, count, -HUGE_VALF);
    std::fill_n(softmax.totals, count, 0.0F);

    if (indexed_) {
      walk_chosen(run.first, head, queries, softmax);
    } else {
      walk_pages(run, head, later_keys, packed, softmax);
    }

    for (int query = 0; query < count; ++query) {
      const int row = run.first + query / group_;
      float* sum = sums + query * width;
      scale_all(sum, width, 1 / softmax.totals[query]);
      if (layer_.gated) {
        float* gates = queries;
        widen(raw_query(row, head, query % group_) + width, width, gates);
        simd().sigmoid(gates, width);
        for (int at = 0; at < width; ++at) sum[at] *= gates[at];
      }
      narrow(sum, width, out.row(row) + (head * group_ + query % group_) * width);
    }
  }

 private:
  [[nodiscard]] Bf16* page_of(int row, int position) const {
    const int lane = batch_.segments[batch_.rows[row].segment].lane;
    return reinterpret_cast<Bf16*>(batch_.memory.page_of(lane, position) + layer_.offset.page);
  }

  // Or the start of a panel of keys. The position's value lies kPageTokens rows further.
  [[nodiscard]] Bf16* key_at(int row, int head, int position) const {
    return page_of(row, position) + (head * 2 * kPageTokens + position % kPageTokens) * layer_.head_width;
  }

  [[nodiscard]] const Bf16* raw_query(int row, int head, int member) const {
    return projected_.row(row) + (head * group_ + member) * layer_.head_width * (layer_.gated ? 2 : 1);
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
  void make_turns(int position, Shift shift, float* turns) const {
    const int half = layer_.rotary_width / 2;
    for (int pair = 0; pair < half; ++pair) {
      const int place = layer_.spatial.place(pair, position, shift);
      const double angle = static_cast<float>(place) * layer_.frequencies.data<float>()[pair];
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

  // Leaves the same numbers in `query` and in the thread's row of `rounded_`.
  void load_query(int row, int thread, const Bf16* raw, int width, const Norm& norm, float* query) const {
    widen(raw, width, query);
    norm_and_rotate(norm, turns_[row], width, query);
    narrow(query, width, rounded_[thread]);
    widen(rounded_[thread], width, query);
  }

  // A NaN counts as 0, so that the scores can be ranked. Their common factor changes no rank and is left out.
  void score_blocks(int row, int thread, int blocks, float* queries, float* scores) const {
    const int heads = layer_.index_heads;
    const int width = layer_.index_width;
    float* products = queries + heads * width;
    for (int at = 0; at < heads * width; at += width) {
      load_query(row, thread, projected_.row(row) + index_column_ + at, width, layer_.index_query_norm, queries + at);
    }
    std::fill_n(scores, blocks, 0.0F);
    for (int first = 0; first < blocks; first += kSpanKeys) {
      const int count = std::min(kSpanKeys, blocks - first);
      const Bf16* keys[kSpanKeys];
      for (int at = 0; at < count; ++at) keys[at] = block_key_at(row, first + at);
      simd().score_keys(queries, heads, width, keys, count, products);
      for (int head = 0; head < heads; ++head) {
        for (int at = 0; at < count; ++at) scores[first + at] += std::max(0.0F, products[head * kSpanKeys + at]);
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
      for (int next = at; next < std::min(at + run, count); ++next, key += layer_.head_width) keys[next] = key;
    }
  }

  void walk_chosen(int row, int head, const float* queries, const Softmax& softmax) const {
    const int skipped = std::max(0, complete_blocks(row) - budget_blocks_) * layer_.index_block;
    const int total = batch_.rows[row].position + 1 - skipped;
    for (int first = 0; first < total; first += kSpanKeys) {
      const int seen = std::min(kSpanKeys, total - first);
      const Bf16* listed[kSpanKeys];
      list_keys(row, head, skipped, first, seen, listed);
      simd().score_keys(queries, group_, softmax.width, listed, seen, softmax.weights);
      simd().weigh_span(softmax, group_, seen);
      for (int at = 0; at < seen; ++at) listed[at] += kPageTokens * softmax.width;
      simd().add_values(softmax, group_, listed, 0, seen, listed[0]);
    }
  }

  // A panel's later keys may be anything. Their scores are never read.
  void walk_pages(RowRun run, int head, const Bf16* later_keys, PackedInputs queries, const Softmax& softmax) const {
    const int width = softmax.width;
    const int count = run.count * group_;
    const int position = batch_.rows[run.first].position;
    for (int first = 0; first <= position; first += kPageTokens) {
      Bf16* keys = key_at(run.first, head, first);
      const Bf16* next_keys =
          first + kPageTokens <= position ? key_at(run.first, head, first + kPageTokens) : later_keys;
      const auto seen_by = [&](int member) { return std::min(kSpanKeys, position + member + 1 - first); };
      const int most_seen = seen_by(run.count - 1);
      const Bf16* values[kSpanKeys];
      for (int at = 0; at < most_seen; ++at) values[at] = keys + (kPageTokens + at) * width;
      for (int at = 0; at < most_seen; at += kPanelRows) {
        const Panel panel{{.columns = width}, reinterpret_cast<std::byte*>(keys + at * width)};
        simd().multiply_panel(panel, queries, count, softmax.weights + at,
                              reinterpret_cast<const std::byte*>(values[at]));
      }
      const int shared = seen_by(0);
      if (shared == most_seen) {
        simd().weigh_span(softmax, count, shared);
      } else {
        for (int member = 0; member < run.count; ++member) {
          simd().weigh_span(softmax.from(int64_t{member} * group_), group_, seen_by(member));
        }
      }
      simd().add_values(softmax, count, values, 0, shared, next_keys);
      for (int member = 1; member < run.count && shared < most_seen; ++member) {
        simd().add_values(softmax.from(int64_t{member} * group_), group_, values, shared, seen_by(member), next_keys);
      }
    }
  }

  const Attention& layer_;
  Batch batch_;
  RowsView projected_;
  int group_;  // query heads that share a KV head
  bool indexed_;
  int budget_blocks_;
  int keys_column_;
  int index_column_;
  int most_blocks_;
  int run_rows_;
  RowRun* runs_;
  Grid<float> turns_;
  Grid<int32_t> chosen_;
  Grid<Bf16> rounded_;
  Grid<InputChunk> packed_;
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

void cpu_run(Context& work, const op::Attend& call) {
  const auto& [layer, batch, projected, out] = call;
  const AttendPass pass(work, layer, batch, projected);
  if (work.reserving) return;

  const auto for_live_rows = [&](int64_t cycles, auto step) {
    work.pool.run(batch.row_count, cycles, [&](int row, int thread) {
      if (batch.rows[row].segment != kNone) (pass.*step)(row, thread);
    });
  };
  int64_t context = 1;
  for (int row = 0; row < batch.row_count; ++row) context = std::max<int64_t>(context, batch.rows[row].position);

  for_live_rows(4000, &AttendPass::store);
  if (layer.index_heads > 0) for_live_rows(1000, &AttendPass::finish_block);
  if (out.empty()) return;
  if (layer.index_heads > 0) for_live_rows(20 * context, &AttendPass::choose_blocks);
  const std::span<const RowRun> runs = pass.list_runs();
  const auto count = static_cast<int>(runs.size());
  const int tasks = count * layer.kv_heads;
  work.pool.run(tasks, context * out.width / layer.kv_heads / 2 + 2000, [&](int task, int thread) {
    const int next = std::min(task + 1, tasks - 1);
    pass.attend(runs[task % count], task / count, pass.first_keys(runs[next % count], next / count), thread, out);
  });
}

}  // namespace lockstep
