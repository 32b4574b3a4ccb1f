// hc_write and hc_read.
#include "diagnostics/cases/cases.h"
#include "diagnostics/contract/row_op.h"
#include "diagnostics/matrices/host_matrix.h"

namespace lockstep::contract {
namespace {

enum class Pending : int { kNothing, kGated, kUngated };

struct HcShape {
  int streams;
  int width;
  Pending pending;
  int rank = 0;
  bool makes_gates = false;
  Stored stored = Stored::kBf16;
  Stored gates = Stored::kBf16;
};

// The fields are the streams, the gates, and what is pending if anything is.
RowOp streams_op(const HcShape& shape) {
  const bool pending = shape.pending != Pending::kNothing;
  RowOp op{.fields = {{"streams", shape.streams * shape.width, pending ? Field::Role::kUpdated : Field::Role::kInput},
                      {"gates", shape.streams, shape.makes_gates ? Field::Role::kUpdated : Field::Role::kInput, true}}};
  if (pending) op.fields.push_back({"pending", shape.width});
  return op;
}

Residuals streams_of(const HcShape& shape, const RowPass& pass) {
  return {pass.views[0], shape.pending == Pending::kNothing ? RowsView{} : pass.views[2],
          reinterpret_cast<float*>(pass.views[1].data), shape.pending != Pending::kUngated};
}

// The write-back is declared to the bit.
Approxes written_streams(const HcShape& shape, const RowInputs& in) {
  Approxes streams = in.fields[0];
  if (shape.pending == Pending::kNothing) return streams;
  for (size_t at = 0; at < streams.size(); ++at) {
    const auto gate = static_cast<float>(shape.pending == Pending::kGated ? in.fields[1][at / shape.width].value : 1);
    const auto added = static_cast<float>(in.fields[2][at % shape.width].value);
    streams[at] = {round_to_bf16(std::fma(gate, added, static_cast<float>(streams[at].value)))};
  }
  return streams;
}

void check_hc_write(Trial& trial, const HcShape& shape) {
  RowOp op = streams_op(shape);
  op.launch = [&](const RowPass& pass) { trial.backend.ops.run(op::HcWrite{streams_of(shape, pass)}); };
  op.reference = [&](const RowInputs& in) { return std::vector<Approxes>{written_streams(shape, in)}; };
  check_row_op(trial, op);
}

void check_hc_read(Trial& trial, const HcShape& shape) {
  const int wide = shape.streams * shape.width;
  const double share = 1.0 / shape.streams;
  Dice dice(wide + shape.rank);
  HyperConnection connection{.streams = shape.streams, .rank = shape.rank};
  const DrawnNorm norm(trial, dice, wide, connection.norm);
  const HostMatrix::Options lowering{.gain = 1.5F * static_cast<float>(shape.streams)};
  std::vector down{HostMatrix(dice, shape.stored, shape.rank, wide, lowering)};
  if (shape.makes_gates) down.emplace_back(dice, shape.gates, shape.streams, wide, lowering);
  const HostMatrix up(dice, shape.stored, wide, shape.rank, {.gain = 2});
  connection.down = load_parts(trial.backend, down, {MatrixLayout::Kind::kHcDown, shape.streams});
  connection.up = load_part(trial.backend, up, {MatrixLayout::Kind::kHcUp, shape.streams});

  RowOp op = streams_op(shape);
  op.fields.push_back({"out", shape.width, Field::Role::kOutput});
  op.referenced_rows = 16;
  // Each stream has a size of its own, so that a norm over the wrong one shows.
  op.shape_input = [&](int /*row*/, int field, std::span<Bf16> values) {
    for (int at = 0; field == 0 && at < wide; ++at)
      values[at] = to_bf16(std::ldexp(to_float(values[at]), at / shape.width - 1));
  };
  op.launch = [&](const RowPass& pass) {
    trial.backend.ops.run(op::HcRead{connection, streams_of(shape, pass), pass.views.back()});
  };
  if (shape.pending != Pending::kNothing) {
    op.variant = [&](const RowPass& pass) {
      Residuals streams = streams_of(shape, pass);
      trial.backend.ops.run(op::HcWrite{streams});
      streams.pending = {};
      trial.backend.ops.run(op::HcRead{connection, streams, pass.views.back()});
    };
  }
  op.reference = [&](const RowInputs& in) {
    std::vector<Approxes> expected(op.fields.size());
    expected[0] = written_streams(shape, in);
    Approxes unit = normed(expected[0], norm.weight, shape.width);
    for (Approx& value : unit) value = rounded(value);
    Approxes lowered = down[0].times(unit);
    for (Approx& value : lowered) value = rounded(silu_of(value * share));
    for (int stream = 0; shape.makes_gates && stream < shape.streams; ++stream) {
      expected[1].push_back(sigmoid_of(down[1].times(stream, unit) * share) * 2.0);
    }
    Approxes& out = expected.back();
    out.resize(shape.width);
    for (int at = 0; at < wide; ++at) {
      out[at % shape.width] =
          out[at % shape.width] + rounded(rounded(sigmoid_of(up.times(at, lowered))) * unit[at]) * share;
    }
    return expected;
  };
  check_row_op(trial, op);
}

}  // namespace

void add_hc_cases(Cases& cases) {
  const auto add = [&](const std::string& name, const HcShape& shape) {
    cases.add(name, [=](Trial& trial) { (shape.rank > 0 ? check_hc_read : check_hc_write)(trial, shape); });
  };
  add("hc_write/4x72", {4, 72, Pending::kGated});
  add("hc_write/3x136 ungated", {3, 136, Pending::kUngated});
  add("hc_read/4x128 rank 64", {4, 128, Pending::kGated, 64, true});
  add("hc_read/4x72 rank 24, first", {4, 72, Pending::kNothing, 24, true});
  add("hc_read/4x2560 rank 8", {4, 2560, Pending::kGated, 8, true});
  add("hc_read/4x64 rank 320", {4, 64, Pending::kGated, 320, true});
  add("hc_read/2x136 rank 40, ungated", {2, 136, Pending::kUngated, 40, true});
  add("hc_read/3x40 rank 16, final", {3, 40, Pending::kGated, 16, false});
  add("hc_read/4x96 rank 32, mxfp8", {4, 96, Pending::kGated, 32, true, Stored::kMxfp8});
  add("hc_read/4x48 rank 48, nvfp4", {4, 48, Pending::kGated, 48, true, Stored::kNvfp4});
  add("hc_read/4x96 rank 136, block-fp8", {4, 96, Pending::kGated, 136, true, Stored::kBlockFp8, Stored::kBlockFp8});
  add("hc_read/4x96 rank 32, affine4", {4, 96, Pending::kGated, 32, true, Stored::kAffine4, Stored::kAffine4});
  add("hc_read/4x64 rank 256, affine4", {4, 64, Pending::kGated, 256, true, Stored::kAffine4, Stored::kAffine4});
  add("hc_read/2x96 rank 32, affine4", {2, 96, Pending::kGated, 32, true, Stored::kAffine4, Stored::kAffine4});
  add("hc_read/4x96 rank 32, fp8 by row", {4, 96, Pending::kGated, 32, true, Stored::kFp8ByRow});
  add("hc_read/4x96 rank 64, int4", {4, 96, Pending::kGated, 64, true, Stored::kInt4By64, Stored::kInt4By64});
  add("hc_read/4x96 rank 32, Q8_0", {4, 96, Pending::kGated, 32, true, blocks_of("Q8_0"), blocks_of("Q8_0")});
  add("hc_read/4x64 rank 256, Q6_K", {4, 64, Pending::kGated, 256, true, blocks_of("Q6_K"), blocks_of("Q4_K")});
  add("hc_read/4x96 rank 64, affine2 and bf16", {4, 96, Pending::kGated, 64, true, Stored::kAffine2By64F16});
  if (!cases.published) return;
  add("hc_read/published affine4", {4, 2560, Pending::kGated, 320, true, Stored::kAffine4, Stored::kAffine4});
  add("hc_read/published affine6", {4, 2560, Pending::kGated, 320, true, Stored::kAffine6, Stored::kAffine6});
  add("hc_write/published", {4, 2560, Pending::kGated});
  add("hc_read/published", {4, 2560, Pending::kGated, 320, true});
  add("hc_read/published final", {4, 2560, Pending::kNothing, 320, false});
}

}  // namespace lockstep::contract
