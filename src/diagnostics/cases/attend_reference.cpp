#include "diagnostics/cases/attend_reference.h"

#include <numeric>

namespace lockstep::contract {
namespace {

// What a text leaves in the cache.
class TextKeys {
 public:
  TextKeys(ThreadPool& pool, const Attention& layer, const AttentionWeights& weights, const Reading& reading)
      : keys(reading.length),
        values(reading.length),
        block_keys(layer.index_heads > 0 ? reading.length / layer.index_block : 0),
        layer_(layer),
        weights_(weights) {
    const int kv_width = layer.kv_heads * layer.head_width;
    const int first_key = layer.query_heads * layer.head_width * (layer.gated ? 2 : 1);
    std::vector<Approxes> raw_keys(reading.length);
    pool.run(reading.length, 1 << 14, [&](int position, int /*thread*/) {
      const Approxes row = reading.input(position);
      const std::span<const Approx> own = std::span(row).subspan(first_key);
      for (int at = 0; at < kv_width; at += layer.head_width) {
        std::ranges::copy(turned(own.subspan(at, layer.head_width), weights.key_norm, position),
                          std::back_inserter(keys[position]));
      }
      values[position].assign(own.begin() + kv_width, own.begin() + 2 * kv_width);
      raw_keys[position].assign(row.end() - layer.index_width, row.end());
    });
    pool.run(std::ssize(block_keys), 1 << 14, [&](int block, int /*thread*/) {
      Approxes mean(layer.index_width);
      for (int position = block * layer.index_block; position < (block + 1) * layer.index_block; ++position) {
        for (size_t at = 0; at < mean.size(); ++at)
          mean[at] = mean[at] + raw_keys[position][at] * (1.0 / layer.index_block);
      }
      block_keys[block] = turned(mean, weights.index_key_norm, block * layer.index_block);
    });
  }

  // A head after its norm and its rotation, each of which may round.
  [[nodiscard]] Approxes turned(std::span<const Approx> raw, const std::vector<float>& norm, int position) const {
    Approxes head = norm.empty() ? Approxes(raw.begin(), raw.end()) : normed(raw, norm, std::ssize(raw));
    const int half = layer_.rotary_width / 2;
    for (int pair = 0; pair < half; ++pair) {
      const double angle = static_cast<float>(position) * weights_.frequencies[pair];
      const Approx cosine{std::cos(angle) * layer_.rotary_scale, 4 * kFp32Variance};
      const Approx sine{std::sin(angle) * layer_.rotary_scale, 4 * kFp32Variance};
      const Approx a = rounded(head[pair]);
      const Approx b = rounded(head[half + pair]);
      head[pair] = a * cosine - b * sine;
      head[half + pair] = b * cosine + a * sine;
    }
    for (Approx& value : head) value = rounded(value);
    return head;
  }

  std::vector<Approxes> keys;
  std::vector<Approxes> values;
  std::vector<Approxes> block_keys;

 private:
  const Attention& layer_;
  const AttentionWeights& weights_;
};

class AttendingRow {
 public:
  AttendingRow(const Attention& layer, const AttentionWeights& weights, const TextKeys& text, const Approxes& row,
               int position)
      : layer_(layer), text_(text), position_(position), width_(layer.head_width) {
    const int step = layer.gated ? 2 * width_ : width_;
    for (int head = 0; head < layer.query_heads; ++head) {
      queries_.push_back(text.turned(std::span(row).subspan(head * step, width_), weights.query_norm, position));
      for (int at = 0; at < width_; ++at)
        gates_.push_back(layer.gated ? sigmoid_of(row[head * step + width_ + at]) : Approx{1});
    }
    if (layer.index_heads > 0) choose_blocks(weights, row);
  }

  Approxes settle(std::span<const Bf16> found) {
    constexpr int kMostSwaps = 24;
    const Field field{"out", static_cast<int>(found.size())};
    const Approxes own_choice = attend();
    Approxes out = own_choice;
    for (int swaps = 0; swaps < kMostSwaps && swap_blocks(field.values_of(found), out); ++swaps) out = attend();
    return count_strays(field, found, out) == 0 ? out : own_choice;
  }

 private:
  void choose_blocks(const AttentionWeights& weights, const Approxes& row) {
    const int width = layer_.index_width;
    scores_.resize((position_ + 1) / layer_.index_block);
    for (int head = 0; head < layer_.index_heads; ++head) {
      const auto raw = std::span(row).last((layer_.index_heads + 1 - head) * width).first(width);
      const Approxes query = text_.turned(raw, weights.index_query_norm, position_);
      for (size_t block = 0; block < scores_.size(); ++block) {
        const Approx product = dot_of(query, text_.block_keys[block]);
        if (product.value + product.margin() < 0) continue;
        // The heads share the key, so their errors are not independent.
        const double deviation = std::sqrt(scores_[block].variance) + std::sqrt(product.variance);
        scores_[block] = {scores_[block].value + std::max(product.value, 0.0), deviation * deviation};
      }
    }
    std::vector<int> ranked(scores_.size());
    std::iota(ranked.begin(), ranked.end(), 0);
    std::ranges::stable_sort(ranked, [&](int a, int b) { return scores_[a].value > scores_[b].value; });
    ranked.resize(std::min<size_t>(ranked.size(), layer_.index_budget / layer_.index_block));
    chosen_.resize(scores_.size());
    for (const int block : ranked) chosen_[block] = true;
  }

  [[nodiscard]] std::span<const Approx> kv_part(const Approxes& row, int head) const {
    return std::span(row).subspan(head / (layer_.query_heads / layer_.kv_heads) * width_, width_);
  }

  // Scores stay far under 700, so float64 needs no largest one subtracted.
  [[nodiscard]] Approx weight_of(int head, int position) const {
    return rounded(exp_of(dot_of(queries_[head], kv_part(text_.keys[position], head)) * (1 / std::sqrt(width_))));
  }

  Approxes attend() {
    Approxes out;
    totals_.clear();
    for (int head = 0; head < layer_.query_heads; ++head) {
      ProductSum total;
      std::vector<ProductSum> sums(width_);
      for (int position = 0; position <= position_; ++position) {
        const size_t block = chosen_.empty() ? 0 : position / layer_.index_block;
        if (block < chosen_.size() && !chosen_[block]) continue;
        const Approx weight = weight_of(head, position);
        total.add(weight, {1});
        const std::span<const Approx> value = kv_part(text_.values[position], head);
        for (int at = 0; at < width_; ++at) sums[at].add(weight, value[at]);
      }
      totals_.push_back(total.total().value);
      const Approx share = inverse_of(total.total());
      for (const ProductSum& sum : sums) out.push_back(rounded(sum.total() * share) * gates_[out.size()]);
    }
    return out;
  }

  // How much nearer to `found` the output would come with this one block added or taken away.
  [[nodiscard]] double gain_of(int block, const std::vector<float>& found, const Approxes& out) const {
    const double sign = chosen_[block] ? -1 : 1;
    double gain = 0;
    for (int head = 0; head < layer_.query_heads; ++head) {
      double total = totals_[head];
      std::vector<double> sums(width_);
      for (int position = block * layer_.index_block; position < (block + 1) * layer_.index_block; ++position) {
        const double weight = sign * weight_of(head, position).value;
        total += weight;
        for (int at = 0; at < width_; ++at) sums[at] += weight * kv_part(text_.values[position], head)[at].value;
      }
      for (int at = 0; at < width_; ++at) {
        const int column = head * width_ + at;
        const double changed = (out[column].value * totals_[head] + sums[at] * gates_[column].value) / total;
        gain += std::pow(found[column] - out[column].value, 2) - std::pow(found[column] - changed, 2);
      }
    }
    return gain;
  }

  [[nodiscard]] bool may_outrank(int block, int other) const {
    const double most = scores_[block].value + scores_[block].margin();
    const double least = std::max(0.0, scores_[other].value - scores_[other].margin());
    return most > least || (most == least && block < other);
  }

  // Makes the allowed exchange that gains most, if one gains.
  bool swap_blocks(const std::vector<float>& found, const Approxes& out) {
    std::vector<double> gains(chosen_.size(), NAN);
    const auto gain = [&](int block) {
      if (std::isnan(gains[block])) gains[block] = gain_of(block, found, out);
      return gains[block];
    };
    double best = 0;
    std::pair<int, int> swapped;
    for (int dropped = 0; dropped < std::ssize(chosen_); ++dropped) {
      for (int added = 0; chosen_[dropped] && added < std::ssize(chosen_); ++added) {
        if (chosen_[added] || !may_outrank(added, dropped) || !(gain(added) + gain(dropped) > best)) continue;
        best = gain(added) + gain(dropped);
        swapped = {dropped, added};
      }
    }
    if (best == 0) return false;
    chosen_[swapped.first] = false;
    chosen_[swapped.second] = true;
    return true;
  }

  const Attention& layer_;
  const TextKeys& text_;
  int position_;
  int width_;
  std::vector<Approxes> queries_;
  Approxes gates_;
  Approxes scores_;  // of the complete blocks
  std::vector<bool> chosen_;
  std::vector<double> totals_;  // of each head's weights, in the last `attend`
};

}  // namespace

std::vector<Approxes> attention_reference(ThreadPool& pool, const Attention& layer, const AttentionWeights& weights,
                                          const Reading& reading) {
  const TextKeys text(pool, layer, weights, reading);
  std::vector<Approxes> expected(reading.positions.size());
  pool.run(std::ssize(expected), 1 << 20, [&](int at, int /*thread*/) {
    const int position = reading.positions[at];
    expected[at] =
        AttendingRow(layer, weights, text, reading.input(position), position).settle(reading.found(position));
  });
  return expected;
}

}  // namespace lockstep::contract
