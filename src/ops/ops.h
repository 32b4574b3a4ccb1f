// The ops. Each keeps one rule: the bits of a row's result depend on that row and its own lane's history, and on
// nothing else. Ops take as many rows as their input view has; where they also take a batch, that is its row count.
//
// An op is a struct of its arguments. Its `check` throws an Error for wrong ones, once for all backends, and returns
// how many rows or segments there are to do.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "ops/batch.h"
#include "ops/sampling.h"
#include "ops/tower_ops.h"
#include "ops/weights.h"

namespace lockstep {

enum class TokenField : int32_t { kToken, kNextToken };

namespace op {

// The table's row for each row's token, repeated to fill the width of `out`. With `pictures`, a row that names one of
// those takes that instead.
struct Embed {
  static constexpr const char* kName = "embed";
  const Matrix& table;
  const Batch& batch;
  TokenField field;
  RowsView out;
  RowsView pictures = {};

  [[nodiscard]] int check() const {
    expect_vectors("embed table", out.columns(0, table.inputs()), out.count, table.inputs());
    if (!pictures.empty()) expect_rows("embed pictures", pictures, pictures.count, table.inputs());
    return expect_rows("embed output", out, batch.row_count, round_up(out.width, table.inputs()));
  }
};

// out[i] = in[rows[i * step]]. With the step, `rows` may point at a field in an array of structs.
struct Gather {
  static constexpr const char* kName = "gather";
  RowsView in;
  const int32_t* rows;
  int step;
  RowsView out;

  [[nodiscard]] int check() const {
    expect_vectors("gather input", in, in.count, in.width);
    return expect_rows("gather output", out, out.count, in.width);
  }
};

// `out` gets every rank's columns. This rank's are the first of `in`.
struct Share {
  static constexpr const char* kName = "share";
  const ColumnSplit& split;
  RowsView in;
  RowsView out;

  // One row in even parts, of which `in` is already one, needs only the exchange.
  [[nodiscard]] bool is_in_place() const {
    return in.count == 1 && split.widest() * split.place.ranks == split.width &&
           in.data == out.data + split.starts[split.place.rank];
  }
  void exchange_in_place() const {
    if (split.place.exchange != nullptr) split.place.exchange->gather(in.data, out.data, in.width * sizeof(Bf16));
  }

  [[nodiscard]] int check() const {
    expect_vectors("share input", in, in.count, split.widest());
    return expect_vectors("share output", out, in.count, split.whole());
  }
};

// residual = bf16(residual + pending), unless `pending` is empty; then out = norm(residual).
struct Normalize {
  static constexpr const char* kName = "norm";
  const Norm& norm;
  RowsView residual;
  RowsView pending;
  RowsView out;

  [[nodiscard]] int check() const {
    expect_vectors("norm input", residual, residual.count, static_cast<int>(norm.weight.size_bytes() / sizeof(float)));
    if (!pending.empty()) expect_rows("norm pending", pending, residual.count, residual.width);
    return expect_rows("norm output", out, residual.count, residual.width);
  }
};

struct Linear {
  static constexpr const char* kName = "linear";
  const Matrix& matrix;
  RowsView in;
  RowsView out;

  [[nodiscard]] int check() const {
    expect_vectors("linear input", in, in.count, matrix.inputs());
    return expect_rows("linear output", out, in.count, matrix.outputs());
  }
};

// `out` is the product of `in` with a matrix, and gets each row's change to it.
struct Adapt {
  static constexpr const char* kName = "adapt";
  const Adaptation& adaptation;
  const Batch& batch;
  RowsView in;
  RowsView out;

  [[nodiscard]] int check() const {
    expect_vectors("adapt input", in, batch.row_count, in.width);
    return expect_rows("adapt output", out, batch.row_count, adaptation.starts[adaptation.parts]);
  }
};

struct ApplyMlp {
  static constexpr const char* kName = "mlp";
  const Mlp& mlp;
  const Batch& batch;  // only for its adapters
  RowsView in;
  RowsView out;

  [[nodiscard]] int check() const {
    expect_vectors("mlp input", in, in.count, mlp.gate_up->inputs());
    return expect_rows("mlp output", out, in.count, mlp.down->outputs());
  }
};

// Routes on the router's fp32 sums. A row adds its experts in rank order, then the shared one.
struct MixExperts {
  static constexpr const char* kName = "experts";
  const Experts& experts;
  const Batch& batch;
  RowsView in;
  RowsView out;

  [[nodiscard]] int check() const {
    experts.check();
    expect_vectors("experts input", in, batch.row_count, experts.router->inputs());
    return expect_rows("experts output", out, batch.row_count, experts.routed.down->outputs());
  }
};

// Adds what is pending to the residuals.
struct HcWrite {
  static constexpr const char* kName = "hc_write";
  const Residuals& residuals;

  [[nodiscard]] int check() const {
    const RowsView values = residuals.values;
    if (residuals.pending.empty()) return 0;
    expect_vectors("hc_write pending", residuals.pending, values.count, residuals.pending.width);
    return expect_rows("hc_write residuals", values, values.count, round_up(values.width, residuals.pending.width));
  }
};

// Adds what is pending, mixes the residuals into `out` and, except in a final mixer, replaces the gates.
struct HcRead {
  static constexpr const char* kName = "hc_read";
  const HyperConnection& connection;
  const Residuals& residuals;
  RowsView out;

  [[nodiscard]] int check() const {
    expect_rows("hc_read residuals", residuals.values, out.count, connection.up->outputs());
    if (!residuals.pending.empty()) expect_rows("hc_read pending", residuals.pending, out.count, out.width);
    return expect_vectors("hc_read output", out, out.count, connection.up->outputs() / connection.streams);
  }
};

// out += ngram(out), where `out` holds the residuals. Nothing may be pending.
struct AddNgram {
  static constexpr const char* kName = "ngram";
  const Ngram& layer;
  const Batch& batch;
  RowsView projected;
  RowsView out;

  [[nodiscard]] int check() const {
    expect_vectors("ngram residual", out.columns(0, layer.width), out.count, layer.width);
    expect_rows("ngram input", projected, batch.row_count, (layer.streams + 1) * layer.width);
    return expect_rows("ngram residuals", out, batch.row_count, layer.streams * layer.width);
  }
};

// DeltaNet. `out` is the gated, normed heads: the input of out_proj.
struct Recur {
  static constexpr const char* kName = "deltanet";
  const DeltaNet& layer;
  const Batch& batch;
  RowsView projected;
  RowsView out;

  [[nodiscard]] int check() const {
    const int values = layer.value_heads * layer.value_width;
    const int keys = layer.key_heads * layer.key_width;
    expect_rows("deltanet input", projected, batch.row_count, 2 * (keys + values + layer.value_heads));
    return expect_rows("deltanet output", out, batch.row_count, values);
  }
};

// Writes the rows' keys and values to their pages, then attends. `out` is the input of o_proj; if it is empty, only the
// pages are written.
struct Attend {
  static constexpr const char* kName = "attend";
  const Attention& layer;
  const Batch& batch;
  RowsView projected;
  RowsView out;

  [[nodiscard]] int check() const {
    const int queries = layer.query_heads * layer.head_width;
    const int index = layer.index_heads > 0 ? (layer.index_heads + 1) * layer.index_width : 0;
    if (!out.empty()) expect_rows("attend output", out, batch.row_count, queries);
    return expect_rows("attend input", projected, batch.row_count,
                       queries * (layer.gated ? 2 : 1) + 2 * layer.kv_heads * layer.head_width + index);
  }
};

// Logits from which `sampling` draws the tokens that it would draw from linear's, though with other log-probabilities:
// a token that cannot be drawn may get a lower logit. So this op's results may depend on the other rows, and the draws
// do not. Every live draw has `deciding_ranks`, and none is forced.
struct ScreenLogits {
  static constexpr const char* kName = "screen";
  const Matrix& matrix;
  const Matrix& screen;
  const Sampling& sampling;
  RowsView in;
  RowsView out;

  [[nodiscard]] int check() const;
};

struct Sample {
  static constexpr const char* kName = "sample";
  const Sampling& sampling;
  RowsView logits;

  [[nodiscard]] int check() const { return expect_rows("sample logits", logits, logits.count, logits.width); }
};

// This and the next are defined in chain_rule.h.
struct Accept {
  static constexpr const char* kName = "accept";
  const Batch& batch;
  const Drawn* drawn;
  const Chain& chain;

  [[nodiscard]] int check() const;
};

struct Extend {
  static constexpr const char* kName = "extend";
  const Drawn* drawn;
  const Chain& chain;

  [[nodiscard]] int check() const { return chain.batch.segment_count; }
};

}  // namespace op

using Op =
    std::variant<op::Embed, op::Gather, op::Share, op::Normalize, op::Linear, op::Adapt, op::ApplyMlp, op::MixExperts,
                 op::HcWrite, op::HcRead, op::AddNgram, op::Recur, op::Attend, op::ScreenLogits, op::Sample, op::Accept,
                 op::Extend, op::CutPatches, op::AddAndCentre, op::Activate, op::TurnPatches, op::AttendPatches>;

const char* name_of(const Op& call);

// Queues ops on a device.
class Ops {
 public:
  Ops() = default;
  Ops(const Ops&) = delete;
  Ops& operator=(const Ops&) = delete;
  virtual ~Ops() = default;

  void run(const Op& call);

  // These throw an Error for a shape that the backend cannot serve.
  [[nodiscard]] virtual LayerBytes layer_bytes(const DeltaNet& layer) const = 0;
  [[nodiscard]] virtual LayerBytes layer_bytes(const Attention& layer) const = 0;
  [[nodiscard]] virtual LayerBytes layer_bytes(const Ngram& layer) const = 0;

  // Makes room for the ops that `largest` calls, and for the same ops on fewer rows. The ops are not run and their
  // pointers are not followed. Returns the scratch bytes now held, or in a dry run, those that would be.
  virtual size_t reserve_scratch(const std::function<void()>& largest, RunKind kind) = 0;

  // Every kernel that an op can launch, under the name that Device::profile gives it.
  [[nodiscard]] virtual std::vector<std::string> kernel_names() const = 0;

  // For tools that watch ops. A watcher must see every call, so its passes cannot be recorded.
  [[nodiscard]] virtual bool can_be_recorded() const { return true; }
  // Which layer the next ops belong to. The MTP layer follows the trunk's last.
  virtual void enter_layer(int /*layer*/) {}

 protected:
  // The op is checked, and has something to do.
  virtual void queue(const Op& call) = 0;
};

}  // namespace lockstep
