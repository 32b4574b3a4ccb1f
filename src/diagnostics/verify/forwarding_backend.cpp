#include "diagnostics/verify/forwarding_backend.h"

namespace lockstep {

std::vector<uint64_t> ForwardingBackend::hash_rows(RowsView rows) {
  const std::vector<Bf16> values = fetch(rows.data, rows.row(rows.count - 1) + rows.width - rows.data);
  std::vector<uint64_t> hashes;
  hashes.reserve(rows.count);
  for (int row = 0; row < rows.count; ++row) {
    const auto* bytes = reinterpret_cast<const char*>(&values[static_cast<size_t>(row) * rows.stride]);
    hashes.push_back(std::hash<std::string_view>()({bytes, rows.width * sizeof(Bf16)}));
  }
  return hashes;
}

void ForwardingBackend::wrote(std::string_view op, RowsView out) {
  if (runs_ops_ && !out.empty()) after_op(op, out);
}

void ForwardingBackend::do_embed(const Matrix& table, const Batch& batch, TokenField field, RowsView out) {
  inner_.embed(table, batch, field, out);
  wrote("embed", out);
}

void ForwardingBackend::do_gather(RowsView in, const int32_t* rows, int step, RowsView out) {
  inner_.gather(in, rows, step, out);
  wrote("gather", out);
}

void ForwardingBackend::do_norm(const Norm& norm, RowsView residual, RowsView pending, RowsView out) {
  inner_.norm(norm, residual, pending, out);
  wrote("norm", out);
}

void ForwardingBackend::do_linear(const Matrix& matrix, RowsView in, RowsView out) {
  inner_.linear(matrix, in, out);
  wrote("linear", out);
}

void ForwardingBackend::do_mlp(const Mlp& mlp, RowsView in, RowsView out) {
  inner_.mlp(mlp, in, out);
  wrote("mlp", out);
}

void ForwardingBackend::do_experts(const Experts& experts, const Batch& batch, RowsView in, RowsView out) {
  inner_.experts(experts, batch, in, out);
  wrote("experts", out);
}

void ForwardingBackend::do_hc_write(const Residuals& streams) {
  inner_.hc_write(streams);
  wrote("hc_write", streams.values);
}

void ForwardingBackend::do_hc_read(const HyperConnection& connection, const Residuals& streams, RowsView out) {
  inner_.hc_read(connection, streams, out);
  wrote("hc_read", out);
}

void ForwardingBackend::do_ngram(const Ngram& layer, const Batch& batch, RowsView projected, RowsView streams) {
  inner_.ngram(layer, batch, projected, streams);
  wrote("ngram", streams);
}

void ForwardingBackend::do_deltanet(const DeltaNet& layer, const Batch& batch, RowsView projected, RowsView out) {
  inner_.deltanet(layer, batch, projected, out);
  wrote("deltanet", out);
}

void ForwardingBackend::do_attend(const Attention& layer, const Batch& batch, RowsView projected, RowsView out) {
  inner_.attend(layer, batch, projected, out);
  wrote("attend", out);
}

void ForwardingBackend::do_sample(const Sampling& sampling, RowsView logits) {
  inner_.sample(sampling, logits);
  if (runs_ops_) after_sample(sampling, logits);
}

void ForwardingBackend::do_accept(const Batch& batch, const Drawn* drawn, const Chain& chain) {
  inner_.accept(batch, drawn, chain);
  if (runs_ops_) after_accept(chain);
}

void ForwardingBackend::do_extend(const Drawn* drawn, const Chain& chain) { inner_.extend(drawn, chain); }

}  // namespace lockstep
