// embed, gather, share and norm.
#include <cstddef>

#include "diagnostics/cases/cases.h"
#include "diagnostics/contract/row_op.h"
#include "diagnostics/matrices/host_matrix.h"

namespace lockstep::contract {
namespace {

void check_embed(Trial& trial, Stored stored, int vocabulary, int width, int copies, TokenField field) {
  Dice dice(width);
  const HostMatrix table(dice, stored, vocabulary, width);
  const MatrixPtr loaded = load_part(trial.backend, table);
  RowOp op{.fields = {{"out", copies * width, Field::Role::kOutput}}, .vocabulary = vocabulary, .takes_batch = true};
  op.launch = [&](const RowPass& pass) { trial.backend.ops.run(op::Embed{*loaded, pass.batch, field, pass.views[0]}); };
  op.reference = [&](const RowInputs& in) {
    const std::vector<float> weights = table.row(field == TokenField::kToken ? in.row.token : in.row.next_token);
    const float scale = table.source().global_scale;
    Approxes out(copies * width);
    for (size_t at = 0; at < out.size(); ++at) out[at] = {weights[at % width] * scale};
    return std::vector<Approxes>{out};
  };
  check_row_op(trial, op);
}

// The rows to take are the batch's tokens, which also makes for a step above 1.
void check_gather(Trial& trial, int width) {
  constexpr int kSourceRows = 37;
  GuardedRows source(trial, {"in", width}, kSourceRows, true, fill_with_noise);
  RowOp op{.fields = {{"out", width, Field::Role::kOutput}}, .vocabulary = kSourceRows};
  op.launch = [&](const RowPass& pass) {
    const auto* tokens = reinterpret_cast<const int32_t*>(pass.batch.rows) + offsetof(RowInfo, token) / sizeof(int32_t);
    trial.backend.ops.run(op::Gather{source.view(), tokens, sizeof(RowInfo) / sizeof(int32_t), pass.views[0]});
  };
  op.reference = [&](const RowInputs& in) {
    std::vector<Bf16> row(width);
    fill_with_noise(in.row.token, row);
    return std::vector<Approxes>{exactly(to_floats(row))};
  };
  check_row_op(trial, op);
  source.collect();
}

// As though every rank had made the same values.
class EchoedExchange final : public Exchange {
 public:
  EchoedExchange(Device& device, int ranks) : device_(device), ranks_(ranks) {}

  void gather(const void* own, void* all, size_t size_bytes) override {
    for (int rank = 0; rank < ranks_; ++rank)
      device_.copy(static_cast<std::byte*>(all) + rank * size_bytes, own, size_bytes);
  }

 private:
  Device& device_;
  int ranks_;
};

void check_share(Trial& trial, int tables, const std::vector<int>& counts) {
  const auto ranks = static_cast<int>(counts.size());
  EchoedExchange exchange(trial.backend.device, ranks);
  ColumnSplit split{.place = {1, ranks, &exchange}, .tables = tables};
  for (int rank = 0; rank < ranks; split.width += counts[rank++]) {
    split.starts[rank] = split.width;
    split.counts[rank] = counts[rank];
  }
  RowOp op{.fields = {{"in", split.widest()}, {"out", split.whole(), Field::Role::kOutput}}};
  op.launch = [&](const RowPass& pass) { trial.backend.ops.run(op::Share{split, pass.views[0], pass.views[1]}); };
  op.reference = [&](const RowInputs& in) {
    Approxes out;
    for (ptrdiff_t table = 0; table < tables; ++table) {
      for (const int count : counts) std::copy_n(in.fields[0].begin() + table * count, count, std::back_inserter(out));
    }
    return std::vector{Approxes{}, out};
  };
  check_row_op(trial, op);
}

void check_norm(Trial& trial, int width, bool pending, const std::function<void(RowOp&)>& plant = {}) {
  Dice dice(width);
  Norm norm;
  const DrawnNorm drawn(trial, dice, width, norm);
  RowOp op{.fields = {{"residual", width, pending ? Field::Role::kUpdated : Field::Role::kInput},
                      {"out", width, Field::Role::kOutput}}};
  if (pending) op.fields.push_back({"pending", width});
  // One row is so small that epsilon matters, and one so large that its squares would overflow fp16.
  op.shape_input = [](int row, int /*field*/, std::span<Bf16> values) {
    if (row != 1 && row != 2) return;
    for (Bf16& value : values) value = to_bf16(to_float(value) * (row == 1 ? 0x1p-10F : 0x1p12F));
  };
  op.launch = [&](const RowPass& pass) {
    trial.backend.ops.run(op::Normalize{norm, pass.views[0], pending ? pass.views[2] : RowsView{}, pass.views[1]});
  };
  op.reference = [&](const RowInputs& in) {
    Approxes residual = in.fields[0];
    for (int at = 0; pending && at < width; ++at) {
      residual[at] = {round_to_bf16(static_cast<float>(residual[at].value + in.fields[2][at].value))};
    }
    return std::vector{residual, normed(residual, drawn.weight, width)};
  };
  if (plant) {
    op.most_rows = kControlRows;
    plant(op);
  }
  check_row_op(trial, op);
}

void add_norm_control(Cases& cases, const char* name, Gate gate, void (*tamper)(Backend&, RowsView in, RowsView out)) {
  cases.add_control(name, gate, [=](Trial& trial) {
    check_norm(trial, 64, false, [&](RowOp& op) {
      op.tamper = [&](const RowPass& pass) { tamper(trial.backend, pass.views[0], pass.views[1]); };
    });
  });
}

void add_norm_controls(Cases& cases) {
  add_norm_control(
      cases, "norm/a write past the end", Gate::kBounds,
      [](Backend& backend, RowsView /*in*/, RowsView out) { write_row(backend, out, out.count, std::vector{1.0F}); });
  add_norm_control(
      cases, "norm/a write to the input", Gate::kBounds,
      [](Backend& backend, RowsView in, RowsView /*out*/) { write_row(backend, in, 0, std::vector{1e9F}); });
  add_norm_control(cases, "norm/the next row weighted by zero", Gate::kContainment,
                   [](Backend& backend, RowsView in, RowsView out) {
                     const float next = read_row(backend, in, std::min(1, in.count - 1))[0];
                     write_row(backend, out, 0, std::vector{read_row(backend, out, 0)[0] + 0 * next});
                   });
  // Right on a buffer of zeros, as a new one often is.
  cases.add_control("norm/a sum that starts from the old output", Gate::kRepeat, [](Trial& trial) {
    check_norm(trial, 64, false, [&](RowOp& op) {
      op.tamper = [&](const RowPass& pass) {
        const RowsView out = pass.views[1];
        const float old = to_float({static_cast<uint16_t>(trial.dirt * 0x101)});
        if (!std::isnan(old)) write_row(trial.backend, out, 0, std::vector{read_row(trial.backend, out, 0)[0] + old});
      };
    });
  });
}

}  // namespace

void add_row_cases(Cases& cases) {
  const auto embed = [&](const std::string& name, Stored stored, int vocabulary, int width, int copies,
                         TokenField field) {
    cases.add(name, [=](Trial& trial) { check_embed(trial, stored, vocabulary, width, copies, field); });
  };
  embed("embed/bf16 1009x72", Stored::kBf16, 1009, 72, 4, TokenField::kToken);
  embed("embed/nvfp4 77x80", Stored::kNvfp4, 77, 80, 1, TokenField::kNextToken);
  embed("embed/mxfp8 77x96", Stored::kMxfp8, 77, 96, 3, TokenField::kToken);
  embed("embed/block-fp8 141x200", Stored::kBlockFp8, 141, 200, 2, TokenField::kToken);
  embed("embed/affine4 77x96", Stored::kAffine4, 77, 96, 4, TokenField::kToken);
  embed("embed/affine5 77x256", Stored::kAffine5By128F32, 77, 256, 1, TokenField::kNextToken);
  embed("embed/fp8 by row 77x96", Stored::kFp8ByRow, 77, 96, 1, TokenField::kToken);
  embed("embed/mxfp4 faint 77x96", Stored::kMxfp4Faint, 77, 96, 1, TokenField::kToken);
  embed("embed/awq 72x96", Stored::kAwqF16, 72, 96, 1, TokenField::kToken);
  for (const char* type : {"Q4_1", "Q3_K", "IQ4_XS", "IQ3_XXS"})
    embed(fmt::format("embed/{} 45x256", type), blocks_of(type), 45, 256, 1, TokenField::kToken);
  if (cases.published) embed("embed/published", Stored::kBf16, 248320, 2560, 4, TokenField::kToken);

  cases.add("gather/136", [](Trial& trial) { check_gather(trial, 136); });
  if (cases.published) cases.add("gather/published", [](Trial& trial) { check_gather(trial, 10240); });

  cases.add("share/two ranks, three tables", [](Trial& trial) { check_share(trial, 3, {16, 16}); });
  cases.add("share/four uneven ranks", [](Trial& trial) { check_share(trial, 1, {256, 128, 136, 8}); });

  cases.add("norm/72", [](Trial& trial) { check_norm(trial, 72, false); });
  cases.add("norm/584 pending", [](Trial& trial) { check_norm(trial, 584, true); });
  cases.add("norm/10240", [](Trial& trial) { check_norm(trial, 10240, false); });
  if (cases.published) cases.add("norm/published pending", [](Trial& trial) { check_norm(trial, 2560, true); });
  add_norm_controls(cases);
}

}  // namespace lockstep::contract
