#include "diagnostics/cases/cases.h"
#include "diagnostics/contract/inputs.h"
#include "diagnostics/contract/lane_op.h"

namespace lockstep::contract {
namespace {

class HostNgram {
 public:
  HostNgram(Trial& trial, Dice dice, Ngram& layer)
      : layer_(layer),
        channels_(layer.streams * layer.width),
        key_norm_(trial, dice, channels_, layer.key_norm),
        query_norm_(trial, dice, channels_, layer.query_norm),
        convolution_norm_(trial, dice, channels_, layer.convolution_norm),
        taps_(dice.normals(channels_ * kConvolutionTaps, 0, 0.5F)) {
    layer.convolution = trial.constant("the convolution", taps_);
  }

  [[nodiscard]] Approxes reference(const Reading& reading, int position) const {
    Approxes sums(channels_);
    for (int tap = 0; tap < kConvolutionTaps; ++tap) {
      const int earlier = position - (kConvolutionTaps - 1 - tap) * layer_.dilation;
      if (earlier < 0) continue;
      // A stream's gate scales all its values alike and the norm undoes that, so its error does not reach here.
      Approxes values = gated_values(reading.input(earlier));
      for (Approx& value : values) value = rounded({value.value});
      const Approxes unit = normed(values, convolution_norm_.weight, layer_.width);
      for (int at = 0; at < channels_; ++at)
        sums[at] = sums[at] + rounded(unit[at]) * taps_[at * kConvolutionTaps + tap];
    }
    const Approxes row = reading.input(position);
    const Approxes values = gated_values(row);
    for (int at = 0; at < channels_; ++at) {
      sums[at] = row[channels_ + layer_.width + at] + rounded(rounded(values[at]) + silu_of(sums[at]));
    }
    return sums;
  }

 private:
  // The row holds the keys, the value and the streams.
  [[nodiscard]] Approxes gated_values(std::span<const Approx> row) const {
    const int width = layer_.width;
    const Approxes keys = normed(row.first(channels_), key_norm_.weight, width);
    const Approxes queries = normed(row.last(channels_), query_norm_.weight, width);
    Approxes values(channels_);
    for (int first = 0; first < channels_; first += width) {
      ProductSum score;
      for (int at = first; at < first + width; ++at) score.add(rounded(keys[at]), rounded(queries[at]));
      const Approx gate = sigmoid_of(through(score.total() * (1 / std::sqrt(width)), [](double s) {
        return std::copysign(std::sqrt(std::max(std::abs(s), 1e-6)), s);
      }));
      for (int at = 0; at < width; ++at) values[first + at] = gate * row[channels_ + at];
    }
    return values;
  }

  const Ngram& layer_;
  int channels_;
  DrawnNorm key_norm_;
  DrawnNorm query_norm_;
  DrawnNorm convolution_norm_;
  std::vector<float> taps_;
};

void check_ngram(Trial& trial, int streams, int width, int dilation) {
  Ngram layer{.streams = streams, .width = width, .dilation = dilation, .offset = kLayerOffset};
  const HostNgram host(trial, Dice(width), layer);
  LaneOp op{{"projected", (streams + 1) * width},
            {"streams", streams * width, Field::Role::kUpdated},
            trial.backend.ops.layer_bytes(layer)};
  op.launch = [&](const Batch& batch, RowsView in, RowsView out) {
    trial.backend.ops.run(op::AddNgram{layer, batch, in, out});
  };
  op.reference = [&](const Reading& reading) {
    std::vector<Approxes> expected(reading.positions.size());
    trial.pool.run(std::ssize(expected), 1 << 20,
                   [&](int at, int /*thread*/) { expected[at] = host.reference(reading, reading.positions[at]); });
    return expected;
  };
  check_lane_op(trial, op);
}

}  // namespace

void add_ngram_cases(Cases& cases) {
  cases.add("ngram/4x128 dilation 3", [](Trial& trial) { check_ngram(trial, 4, 128, 3); });
  cases.add("ngram/3x72 dilation 2", [](Trial& trial) { check_ngram(trial, 3, 72, 2); });
  if (cases.published) cases.add("ngram/published", [](Trial& trial) { check_ngram(trial, 4, 2560, 3); });
}

}  // namespace lockstep::contract
