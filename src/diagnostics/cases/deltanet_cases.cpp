#include <deque>
#include <set>

#include "diagnostics/cases/cases.h"
#include "diagnostics/contract/inputs.h"
#include "diagnostics/contract/lane_op.h"

namespace lockstep::contract {
namespace {

struct DeltaNetShape {
  int key_heads;
  int value_heads;
  int key_width;
  int value_width;
  bool sigmoid_gate;
  int longest_text = 4400;
  bool deals_heads = false;

  [[nodiscard]] int keys() const { return key_heads * key_width; }
  [[nodiscard]] int values() const { return value_heads * value_width; }
  [[nodiscard]] int channels() const { return 2 * keys() + values(); }
};

// One head's inputs at one position.
struct HeadStep {
  Approxes query;
  Approxes key;
  Approxes value;
  Approxes gate;
  double decay = 0;
  Approx strength;
  Approxes change;  // strength * (value - S'key), with the error that this step alone gives it
};

// The variance that the state's errors give to S'query after the last of `steps`. Each step's error is carried forward
// by the later steps' decay * (I - strength * key key'), so the query is carried back through them instead.
std::vector<double> state_variance(std::span<const HeadStep> steps) {
  std::vector<double> variance(steps.back().value.size());
  Approxes probe = steps.back().query;
  for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
    const double along_key = dot_of(probe, step->key).value;
    double from_key = 0;
    double length = 0;
    for (size_t at = 0; at < probe.size(); ++at) {
      from_key += probe[at].value * probe[at].value * step->key[at].variance;
      probe[at].value = step->decay * (probe[at].value - step->strength.value * along_key * step->key[at].value);
      length += probe[at].value * probe[at].value;
    }
    for (size_t at = 0; at < variance.size(); ++at) {
      const Approx change = step->change[at];
      variance[at] += from_key * change.value * change.value + along_key * along_key * change.variance;
    }
    if (length < 1e-24) break;
  }
  return variance;
}

class HostDeltaNet {
 public:
  HostDeltaNet(Trial& trial, const DeltaNetShape& shape, Dice dice)
      : layer{shape.key_heads, shape.value_heads, shape.key_width, shape.value_width, shape.sigmoid_gate},
        shape_(shape),
        norm_(trial, dice, shape.value_width, layer.norm),
        taps_(dice.normals(shape.channels() * kConvolutionTaps, 0, 0.5F)),
        a_log_(dice.normals(shape.value_heads, -2, 1.5F)),
        dt_bias_(dice.normals(shape.value_heads, 0, 1)) {
    a_log_.front() = -8;   // remembers thousands of rows
    dt_bias_.back() = 25;  // where softplus is linear
    layer.convolution = trial.constant("the convolution", taps_);
    layer.a_log = trial.constant("A_log", a_log_);
    layer.dt_bias = trial.constant("dt_bias", dt_bias_);
    layer.offset = kLayerOffset;
    layer.deals_heads = shape.deals_heads;
  }

  // Every head of a short text. Of a long one the first, the last and a seeded few.
  [[nodiscard]] std::vector<Approxes> reference(ThreadPool& pool, const Reading& reading) const {
    const int heads = shape_.value_heads;
    std::set<int> sampled{0, heads - 1};
    Dice dice(heads);
    for (int at = 0; at < (reading.length > 500 ? heads / 12 : heads); ++at) {
      sampled.insert(reading.length > 500 ? dice.below(heads) : at);
    }
    const std::vector<int> chosen(sampled.begin(), sampled.end());
    std::vector<Approxes> expected(reading.positions.size(), Approxes(shape_.values(), kUnchecked));
    pool.run(std::ssize(chosen), 1 << 20, [&](int at, int /*thread*/) { walk(reading, chosen[at], expected); });
    return expected;
  }

  DeltaNet layer;

 private:
  // `rows` ends with the present one.
  [[nodiscard]] Approxes convolved(const std::deque<Approxes>& rows, int first, int count) const {
    Approxes values(count);
    for (int at = 0; at < count; ++at) {
      ProductSum sum;
      for (size_t row = 0; row < rows.size(); ++row) {
        sum.add({taps_[(first + at + 1) * kConvolutionTaps - rows.size() + row]}, rows[row][first + at]);
      }
      values[at] = rounded(silu_of(sum.total()));
    }
    return values;
  }

  [[nodiscard]] HeadStep step_of(const std::deque<Approxes>& rows, int head) const {
    const auto unit_head = [&](int first, double factor) {
      Approxes values = convolved(rows, first, shape_.key_width);
      const Approx scale = inverse_root_of(dot_of(values, values) + Approx{1e-6}) * factor;
      for (Approx& value : values) value = rounded(value * scale);
      return values;
    };
    const int query = head / (shape_.value_heads / shape_.key_heads) * shape_.key_width;
    const Approx* gates = &rows.back()[shape_.channels() + head * shape_.value_width];
    const Approx* scalars = &rows.back()[shape_.channels() + shape_.values() + head];
    const double softplus = std::log1p(std::exp(scalars->value + dt_bias_[head]));
    return {unit_head(query, 1 / std::sqrt(shape_.key_width)),
            unit_head(shape_.keys() + query, 1),
            convolved(rows, 2 * shape_.keys() + head * shape_.value_width, shape_.value_width),
            {gates, gates + shape_.value_width},
            std::exp(-std::exp(double{a_log_[head]}) * softplus),
            sigmoid_of(scalars[shape_.value_heads])};
  }

  // `state` is [value][key].
  void advance(HeadStep& step, std::vector<double>& state) const {
    for (int column = 0; column < shape_.value_width; ++column) {
      const std::span<double> cells = std::span(state).subspan(column * shape_.key_width, shape_.key_width);
      Approx recalled;
      for (size_t at = 0; at < cells.size(); ++at) {
        const double cell = cells[at] * step.decay;
        recalled.value += cell * step.key[at].value;
        recalled.variance += cell * cell * step.key[at].variance;
      }
      const Approx change = step.change.emplace_back(step.strength * (step.value[column] - recalled));
      for (size_t at = 0; at < cells.size(); ++at)
        cells[at] = cells[at] * step.decay + step.key[at].value * change.value;
    }
  }

  void walk(const Reading& reading, int head, std::vector<Approxes>& expected) const {
    const int width = shape_.value_width;
    std::vector<double> state(width * shape_.key_width);
    std::deque<Approxes> rows;
    std::vector<HeadStep> steps;
    for (size_t asked = 0; asked < expected.size(); ++asked) {
      while (std::ssize(steps) <= reading.positions[asked]) {
        if (rows.size() == kConvolutionTaps) rows.pop_front();
        rows.push_back(reading.input(std::ssize(steps)));
        advance(steps.emplace_back(step_of(rows, head)), state);
      }
      const HeadStep& step = steps.back();
      const std::vector<double> variance = state_variance(steps);
      Approxes read(width);
      for (int column = 0; column < width; ++column) {
        ProductSum sum;
        for (int at = 0; at < shape_.key_width; ++at) sum.add({state[column * shape_.key_width + at]}, step.query[at]);
        read[column] = rounded(sum.total() + Approx{0, variance[column]});
      }
      read = normed(read, norm_.weight, width);
      const int group = shape_.value_heads / shape_.key_heads;
      const int place = shape_.deals_heads ? head % group * shape_.key_heads + head / group : head;
      for (int at = 0; at < width; ++at) {
        expected[asked][place * width + at] = read[at] * (shape_.sigmoid_gate ? sigmoid_of : silu_of)(step.gate[at]);
      }
    }
  }

  DeltaNetShape shape_;
  DrawnNorm norm_;
  std::vector<float> taps_;
  std::vector<float> a_log_;
  std::vector<float> dt_bias_;
};

using DeltaNetFault = void (*)(Backend&, const DeltaNetShape&, const Batch&, RowsView in);

void check_deltanet(Trial& trial, const DeltaNetShape& shape, DeltaNetFault fault = nullptr) {
  const HostDeltaNet host(trial, shape, Dice(shape.channels()));
  LaneOp op{{"projected", shape.channels() + shape.values() + 2 * shape.value_heads},
            {"out", shape.values(), Field::Role::kOutput},
            trial.backend.ops.layer_bytes(host.layer)};
  op.longest_text = shape.longest_text;
  op.shape_input = [&](int position, std::span<Bf16> row) {
    // Queries and keys so short that the epsilons matter.
    for (int at = 0; position >= 6 && position <= 10 && at < 2 * shape.keys(); ++at) {
      row[at] = to_bf16(to_float(row[at]) * 0x1p-11F);
    }
    // The first head's later steps are so weak that a state in bf16 would lose them.
    Bf16& strength = row[row.size() - shape.value_heads];
    if (position > 30) strength = to_bf16(to_float(strength) - 7);
  };
  op.launch = [&](const Batch& batch, RowsView in, RowsView out) {
    trial.backend.ops.run(op::Recur{host.layer, batch, in, out});
  };
  op.variant = [&](const Batch& batch, RowsView in, RowsView out) {
    for (int segment = 0; segment < batch.segment_count; ++segment) {
      op.launch({batch.rows, batch.segments + segment, batch.row_count, 1, batch.memory}, in, out);
    }
  };
  op.reference = [&](const Reading& reading) { return host.reference(trial.pool, reading); };
  if (fault != nullptr) {
    op.most_lanes = 2;
    op.tamper = [&](const Batch& batch, RowsView in) { fault(trial.backend, shape, batch, in); };
  }
  check_lane_op(trial, op);
}

void shift_convolution(Backend& backend, const DeltaNetShape& shape, const Batch& /*batch*/, RowsView in) {
  for (int row = in.count - 1; row > 0; --row)
    backend.device.copy(in.row(row), in.row(row - 1), shape.channels() * sizeof(Bf16));
}

void drop_kept_draft(Backend& backend, const DeltaNetShape& /*shape*/, const Batch& batch, RowsView /*in*/) {
  Segment segment;
  backend.device.download(&segment, batch.segments, sizeof segment);
  backend.device.wait();
  if (segment.pending_rows > 1) --segment.pending_rows;
  backend.device.upload(batch.segments, &segment, sizeof segment);
}

}  // namespace

void add_deltanet_cases(Cases& cases) {
  const auto add = [&](const std::string& name, const DeltaNetShape& shape) {
    cases.add("deltanet/" + name, [=](Trial& trial) { check_deltanet(trial, shape); });
  };
  add("1 and 3 heads of 128", {1, 3, 128, 128, true});
  add("2 and 2 heads of 64, silu", {2, 2, 64, 64, false, 1200});
  add("2 and 4 heads of 24 and 40", {2, 4, 24, 40, false});
  add("2 and 6 heads of 32, dealt", {2, 6, 32, 32, true, 300, true});
  if (cases.published) add("published", {16, 48, 128, 128, true});

  const auto control = [&](const std::string& name, Gate gate, DeltaNetFault fault) {
    cases.add_control("deltanet/" + name, gate, [=](Trial& trial) {
      check_deltanet(trial, {1, 1, 32, 32, true, 140}, fault);
    });
  };
  control("a convolution window shifted one row too far", Gate::kReference, shift_convolution);
  control("a kept draft left out of the state", Gate::kInvariance, drop_kept_draft);
}

}  // namespace lockstep::contract
