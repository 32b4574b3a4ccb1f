#include "ops/backend.h"

#include <string_view>

#include "base/error.h"

namespace lockstep {
namespace {

void expect_rows(std::string_view what, RowsView view, int count, int width) {
  if (view.empty()) fail("{}: the view is empty", what);
  if (view.count != count || view.width != width) {
    fail("{}: expected {} rows of {}, found {} of {}", what, count, width, view.count, view.width);
  }
  if (view.stride < view.width) fail("{}: the stride {} is less than the width {}", what, view.stride, view.width);
  if (reinterpret_cast<uintptr_t>(view.data) % (kRowAlignment * sizeof(Bf16)) != 0 ||
      view.stride % kRowAlignment != 0) {
    fail("{}: rows must start at multiples of {} bytes", what, kRowAlignment * sizeof(Bf16));
  }
}

void expect_whole_vectors(std::string_view what, int width) {
  if (width <= 0 || width % kRowAlignment != 0) {
    fail("{}: expected a width that is a multiple of {}, found {}", what, kRowAlignment, width);
  }
}

}  // namespace

Buffer Backend::load(std::span<const float> values) {
  Buffer buffer = allocate(values.size_bytes());
  upload(buffer.data(), values.data(), values.size_bytes());
  return buffer;
}

void Backend::embed(const Matrix& table, const Batch& batch, TokenField field, RowsView out) {
  expect_whole_vectors("embed table", table.inputs());
  expect_rows("embed output", out, batch.row_count, round_up(out.width, table.inputs()));
  if (out.count > 0) do_embed(table, batch, field, out);
}

void Backend::gather(RowsView in, const int32_t* rows, int step, RowsView out) {
  expect_whole_vectors("gather input", in.width);
  expect_rows("gather input", in, in.count, in.width);
  expect_rows("gather output", out, out.count, in.width);
  if (out.count > 0) do_gather(in, rows, step, out);
}

void Backend::norm(const Norm& norm, RowsView residual, RowsView pending, RowsView out) {
  const auto width = static_cast<int>(norm.weight.size_bytes() / sizeof(float));
  expect_whole_vectors("norm weight", width);
  expect_rows("norm input", residual, residual.count, width);
  if (!pending.empty()) expect_rows("norm pending", pending, residual.count, width);
  expect_rows("norm output", out, residual.count, width);
  if (out.count > 0) do_norm(norm, residual, pending, out);
}

void Backend::linear(const Matrix& matrix, RowsView in, RowsView out) {
  expect_whole_vectors("linear input", in.width);
  expect_rows("linear input", in, in.count, matrix.inputs());
  expect_rows("linear output", out, in.count, matrix.outputs());
  if (out.count > 0) do_linear(matrix, in, out);
}

void Backend::mlp(const Mlp& mlp, RowsView in, RowsView out) {
  expect_whole_vectors("mlp input", in.width);
  expect_rows("mlp input", in, in.count, mlp.gate_up->inputs());
  expect_rows("mlp output", out, in.count, mlp.down->outputs());
  if (out.count > 0) do_mlp(mlp, in, out);
}

void Backend::experts(const Experts& experts, const Batch& batch, RowsView in, RowsView out) {
  if (experts.chosen < 1 || experts.chosen > experts.count) {
    fail("experts: cannot choose {} of {}", experts.chosen, experts.count);
  }
  expect_whole_vectors("experts input", in.width);
  expect_rows("experts input", in, batch.row_count, experts.router->inputs());
  expect_rows("experts output", out, batch.row_count, experts.routed.down->outputs());
  if (out.count > 0) do_experts(experts, batch, in, out);
}

void Backend::hc_write(const Residuals& streams) {
  if (streams.pending.empty()) return;
  const RowsView values = streams.values;
  expect_whole_vectors("hc_write pending", streams.pending.width);
  expect_rows("hc_write pending", streams.pending, values.count, streams.pending.width);
  expect_rows("hc_write streams", values, values.count, round_up(values.width, streams.pending.width));
  if (values.count > 0) do_hc_write(streams);
}

void Backend::hc_read(const HyperConnection& connection, const Residuals& streams, RowsView out) {
  const int width = connection.up->outputs() / connection.streams;
  expect_whole_vectors("hc_read output", width);
  expect_rows("hc_read streams", streams.values, out.count, connection.up->outputs());
  if (!streams.pending.empty()) expect_rows("hc_read pending", streams.pending, out.count, width);
  expect_rows("hc_read output", out, out.count, width);
  if (out.count > 0) do_hc_read(connection, streams, out);
}

void Backend::ngram(const Ngram& layer, const Batch& batch, RowsView projected, RowsView streams) {
  expect_whole_vectors("ngram streams", layer.width);
  expect_rows("ngram input", projected, batch.row_count, (layer.streams + 1) * layer.width);
  expect_rows("ngram streams", streams, batch.row_count, layer.streams * layer.width);
  if (batch.row_count > 0) do_ngram(layer, batch, projected, streams);
}

void Backend::deltanet(const DeltaNet& layer, const Batch& batch, RowsView projected, RowsView out) {
  const int values = layer.value_heads * layer.value_width;
  const int keys = layer.key_heads * layer.key_width;
  expect_rows("deltanet input", projected, batch.row_count, 2 * (keys + values + layer.value_heads));
  expect_rows("deltanet output", out, batch.row_count, values);
  if (batch.row_count > 0) do_deltanet(layer, batch, projected, out);
}

void Backend::attend(const Attention& layer, const Batch& batch, RowsView projected, RowsView out) {
  const int queries = layer.query_heads * layer.head_width;
  const int index = layer.index_heads > 0 ? (layer.index_heads + 1) * layer.index_width : 0;
  expect_rows("attend input", projected, batch.row_count,
              queries * (layer.gated ? 2 : 1) + 2 * layer.kv_heads * layer.head_width + index);
  if (!out.empty()) expect_rows("attend output", out, batch.row_count, queries);
  if (batch.row_count > 0) do_attend(layer, batch, projected, out);
}

void Backend::sample(const Sampling& sampling, RowsView logits) {
  expect_rows("sample logits", logits, logits.count, logits.width);
  if (logits.count > 0) do_sample(sampling, logits);
}

void Backend::accept(const Batch& batch, const Drawn* drawn, const Chain& chain) {
  if (chain.batch.segment_count != batch.segment_count) {
    fail("accept: expected a chain of {} segments, found {}", batch.segment_count, chain.batch.segment_count);
  }
  if (batch.segment_count > 0) do_accept(batch, drawn, chain);
}

void Backend::extend(const Drawn* drawn, const Chain& chain) {
  if (chain.batch.segment_count > 0) do_extend(drawn, chain);
}

}  // namespace lockstep
