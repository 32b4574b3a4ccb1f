// Adapters' changes to a product and to an MLP.
#include "diagnostics/cases/cases.h"
#include "diagnostics/cases/host_adaptation.h"

namespace lockstep::contract {
namespace {

void check_adapt(Trial& trial, int inputs, const std::vector<int>& widths) {
  const HostAdaptation host(trial, inputs, widths);
  const Adaptation& adaptation = host.loaded;
  RowOp op = adapted_op({{"in", inputs}, {"out", adaptation.starts[adaptation.parts], Field::Role::kUpdated}});
  op.launch = [&](const RowPass& pass) {
    trial.backend.ops.run(op::Adapt{adaptation, pass.batch, pass.views[0], pass.views[1]});
  };
  op.reference = [&](const RowInputs& in) {
    Approxes out = in.fields[1];
    for (int part = 0; part < adaptation.parts; ++part)
      host.add(in.row.adapter, part, in.fields[0], std::span(out).subspan(adaptation.starts[part], widths[part]));
    return std::vector{Approxes{}, out};
  };
  check_row_op(trial, op);
}

void check_adapted_mlp(Trial& trial, int width, int hidden, Stored stored, bool is_changed) {
  Dice dice(hidden);
  const std::vector<HostMatrix> gate_up = {{dice, stored, hidden, width}, {dice, stored, hidden, width}};
  const HostMatrix down(dice, stored, width, hidden);
  const MlpAdaptation adaptation(trial, width, hidden);
  Mlp mlp{load_parts(trial.backend, gate_up, {MatrixLayout::Kind::kGated}), load_part(trial.backend, down)};
  adaptation.give_to(mlp);
  RowOp op = adapted_op({{"in", width}, {"out", width, Field::Role::kOutput}});
  const auto launch = [&](const RowPass& pass, bool adapts) {
    Batch batch = pass.batch;
    batch.adapts = adapts;
    trial.backend.ops.run(op::ApplyMlp{mlp, batch, pass.views[0], pass.views[1]});
  };
  op.launch = [&](const RowPass& pass) { launch(pass, true); };
  if (!is_changed) {
    op.vocabulary = 1;
    op.variant = [&](const RowPass& pass) { launch(pass, false); };
  }
  op.reference = [&](const RowInputs& in) {
    return std::vector{Approxes{}, adaptation.reference(in.row.adapter, gate_up, down, in.fields[0])};
  };
  check_row_op(trial, op);
}

}  // namespace

void add_adapt_cases(Cases& cases) {
  const auto mlp = [&](const char* name, int width, int hidden, Stored stored, bool is_changed) {
    cases.add(name, [=](Trial& trial) { check_adapted_mlp(trial, width, hidden, stored, is_changed); });
  };
  cases.add("adapt/296, parts of 272, 6 and 10", [](Trial& trial) { check_adapt(trial, 296, {272, 6, 10}); });
  mlp("adapt/mlp", 96, 40, Stored::kBf16, true);
  cases.slow = true;
  mlp("adapt/rows without one keep their bits, nvfp4", 96, 80, Stored::kNvfp4, false);
  mlp("adapt/rows without one keep their bits, affine", 96, 64, Stored::kAffine4, false);
  mlp("adapt/mlp, exl3", 96, 40, trellis_of(4), true);
  cases.slow = false;
  if (!cases.published) return;
  cases.add("adapt/published", [](Trial& trial) { check_adapt(trial, 2560, {10240, 6144, 48, 48}); });
  mlp("adapt/published mlp", 2560, 640, Stored::kMxfp8, true);
  mlp("adapt/published rows without one", 2560, 640, Stored::kMxfp8, false);
  mlp("adapt/published dense rows without one", 1024, 3584, Stored::kBf16, false);
}

}  // namespace lockstep::contract
