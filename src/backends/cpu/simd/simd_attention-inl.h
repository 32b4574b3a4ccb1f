// Part of simd.cpp: the steps of attention over one span of keys. No sum changes its order with its tile.

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {

template <int Queries>
void score_keys(const float* queries, int count, int width, const Bf16* const* keys, int seen, float* scores) {
  constexpr int kKeys = 4;
  for (; count >= Queries; count -= Queries, queries += Queries * width, scores += Queries * kSpanKeys) {
    for (int first = 0; first < seen; first += kKeys) {
      const Bf16* own[kKeys];
      for (int k = 0; k < kKeys; ++k) own[k] = keys[std::min(first + k, seen - 1)];
      Narrow tile[Queries * kKeys];
      for (Narrow& sum : tile) sum = hn::Zero(kNarrow);
      for (int64_t at = 0; at < width; at += kNarrowLanes) {
#pragma GCC unroll 4
        for (int k = 0; k < kKeys; ++k) {
          const Narrow key = load_bf16(kNarrow, own[k] + at);
          for (int q = 0; q < Queries; ++q) {
            tile[q * kKeys + k] = hn::MulAdd(hn::LoadU(kNarrow, queries + q * width + at), key, tile[q * kKeys + k]);
          }
        }
      }
#pragma GCC unroll 12
      for (int t = 0; t < Queries * kKeys; ++t) scores[t / kKeys * kSpanKeys + first + t % kKeys] = total_of(tile[t]);
    }
  }
  if constexpr (Queries > 1) score_keys<Queries - 1>(queries, count, width, keys, seen, scores);
}

inline void weigh_span(const Softmax& softmax, int count, int seen) {
  const float factor = 1 / std::sqrt(static_cast<float>(softmax.width));
  const int end = round_up(seen, kWideLanes);
  for (int query = 0; query < count; ++query) {
    const Softmax own = softmax.from(query);
    std::fill(own.weights + seen, own.weights + end, -HUGE_VALF);
    Wide leads = hn::Load(kWide, own.weights);
    for (int at = kWideLanes; at < end; at += kWideLanes) leads = hn::Max(leads, hn::Load(kWide, own.weights + at));
    const float lead = hn::GetLane(hn::MaxOfLanes(kWide, leads));
    if (lead > *own.leads) {
      const float shrink = hn::GetLane(exp_of(hn::Set(kWide, (*own.leads - lead) * factor)));
      *own.totals *= shrink;
      for (float& sum : std::span(own.sums, own.width)) sum *= shrink;
      *own.leads = lead;
    }
  }
  for (int query = 0; query < count; ++query) {
    const Softmax own = softmax.from(query);
    const Wide lead = hn::Set(kWide, *own.leads);
    Wide totals = hn::Zero(kWide);
    for (int at = 0; at < end; at += kWideLanes) {
      const Wide weights = exp_of(hn::Mul(hn::Sub(hn::Load(kWide, own.weights + at), lead), hn::Set(kWide, factor)));
      hn::Store(weights, kWide, own.weights + at);
      totals = hn::Add(totals, weights);
    }
    *own.totals += total_of(totals);
  }
}

struct ValueSpan {
  const Bf16* const* values;
  int first;
  int end;
  const Bf16* ahead;
};

// Adds to the sums from column `at` on, as far as whole tiles reach, and returns that column.
template <int Queries, int Vectors, typename Tag>
HWY_INLINE int add_value_tiles(Tag tag, const Softmax& softmax, const ValueSpan& span, int at) {
  constexpr int kLanes = hn::MaxLanes(Tag());
  for (; at + Vectors * kLanes <= softmax.width; at += Vectors * kLanes) {
    hn::Vec<Tag> tile[Queries * Vectors];
    const auto sum_at = [&](int t) { return softmax.sums + t / Vectors * softmax.width + at + t % Vectors * kLanes; };
#pragma GCC unroll 24
    for (int t = 0; t < Queries * Vectors; ++t) tile[t] = hn::LoadU(tag, sum_at(t));
    for (int64_t key = span.first; key < span.end; ++key) {
      for (int own = 0; own < Vectors * kLanes; own += 32) {
        __builtin_prefetch(span.ahead + key * softmax.width + at + own, 0, 2);
      }
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        const hn::Vec<Tag> value = load_bf16(tag, span.values[key] + at + v * kLanes);
#pragma GCC unroll 6
        for (int q = 0; q < Queries; ++q) {
          const hn::Vec<Tag> weight = hn::Set(tag, softmax.weights[q * kSpanKeys + key]);
          tile[q * Vectors + v] = hn::MulAdd(weight, value, tile[q * Vectors + v]);
        }
      }
    }
#pragma GCC unroll 24
    for (int t = 0; t < Queries * Vectors; ++t) hn::StoreU(tile[t], tag, sum_at(t));
  }
  return at;
}

template <int Queries>
void add_values(const Softmax& softmax, int count, const Bf16* const* values, int first, int end, const Bf16* ahead) {
  const ValueSpan span{values, first, end, ahead};
  Softmax rest = softmax;
  for (; count >= Queries; count -= Queries, rest = rest.from(Queries)) {
    add_value_tiles<Queries, 1>(kNarrow, rest, span, add_value_tiles<Queries, 4>(kWide, rest, span, 0));
  }
  if constexpr (Queries > 1) add_values<std::min(Queries - 1, 3)>(rest, count, values, first, end, ahead);
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
