#include "diagnostics/verify/tracer.h"

#include <algorithm>
#include <utility>

#include "ops/sampler_rule.h"

namespace lockstep {

// Tells the tracer whose rows a pass holds, and when its trunk runs.
class Tracer::TracedModel : public Model {
 public:
  TracedModel(Tracer& tracer, Model& inner) : tracer_(tracer), inner_(inner) {}

  [[nodiscard]] const ModelInfo& info() const override { return inner_.info(); }
  [[nodiscard]] const Matrix& lm_head() const override { return inner_.lm_head(); }
  [[nodiscard]] const Tower* tower() const override { return inner_.tower(); }
  void reserve(Allocator& allocator, int rows, int segments) override { inner_.reserve(allocator, rows, segments); }

  void prepare(Device& device, std::span<const SegmentTokens> segments) override {
    tracer_.name_rows(segments);
    inner_.prepare(device, segments);
  }
  void prepare_ahead(std::span<const SegmentTokens> segments) override { inner_.prepare_ahead(segments); }

  RowsView forward(Ops& ops, const Batch& batch) override {
    tracer_.in_trunk_ = true;
    tracer_.call_ = 0;
    const RowsView hidden = inner_.forward(ops, batch);
    tracer_.in_trunk_ = false;
    return hidden;
  }

  RowsView absorb(Ops& ops, const Batch& batch, bool cache_only) override {
    return inner_.absorb(ops, batch, cache_only);
  }
  RowsView start_chain(Ops& ops, const Batch& batch, const Chain& chain) override {
    return inner_.start_chain(ops, batch, chain);
  }
  RowsView step_chain(Ops& ops, const Chain& chain) override { return inner_.step_chain(ops, chain); }

  void run_tower(const Backend& backend, const Picture& picture, int piece, int shelf_row) override {
    inner_.run_tower(backend, picture, piece, shelf_row);
  }
  void call_largest_picture(Ops& ops) override { inner_.call_largest_picture(ops); }
  bool bring_adapter(Device& device, const Adapter& adapter, AdapterRoom room) override {
    return inner_.bring_adapter(device, adapter, room);
  }
  void drop_adapters() override { inner_.drop_adapters(); }

 private:
  Tracer& tracer_;
  Model& inner_;
};

Tracer::Tracer(Backend& inner, Model& model, int first_position)
    : OpWatcher(inner), model_(std::make_unique<TracedModel>(*this, model)), first_position_(first_position) {}

Tracer::~Tracer() = default;

void Tracer::name_rows(std::span<const SegmentTokens> segments) {
  rows_.clear();
  for (const SegmentTokens& segment : segments) {
    rows_.resize(segment.first_row);
    uint64_t history = 1;
    for (int position = 0; position < std::ssize(segment); ++position) {
      history = mix_bits(history + 1) ^ static_cast<uint32_t>(segment[position]);
      if (position < std::ssize(segment) - segment.rows) continue;
      rows_.push_back({position, position >= first_position_ ? &hashes_[history] : nullptr});
    }
  }
}

void Tracer::after_op(const Op& call) {
  // Screened logits differ from the others by design.
  const bool screened = std::exchange(follows_screen_, std::holds_alternative<op::ScreenLogits>(call));
  if (const auto* sample = std::get_if<op::Sample>(&call)) return screened ? void() : after_sample(*sample);
  if (!in_trunk_ || std::ranges::all_of(rows_, [](const TracedRow& row) { return row.hashes == nullptr; })) return;
  const std::vector<uint64_t> hashes = hash_rows(output_of(call).first(static_cast<int>(rows_.size())));
  for (size_t row = 0; row < rows_.size(); ++row) compare(rows_[row], hashes[row], layer(), name_of(call));
  ++call_;
}

void Tracer::after_sample(const op::Sample& call) {
  const auto& [sampling, logits] = call;
  if (sampling.adjustments == nullptr) return;  // the MTP layer's
  const std::vector<Draw> draws = inner().device.fetch(sampling.draws, logits.count);
  const std::vector<uint64_t> hashes = hash_rows(logits);
  for (int index = 0; index < logits.count; ++index) {
    if (draws[index].segment != kNone)
      compare(rows_[draws[index].row], hashes[index], model_->info().layers, "lm_head");
  }
}

void Tracer::compare(const TracedRow& row, uint64_t hash, int at_layer, std::string_view op) {
  if (row.hashes == nullptr) return;
  if (row.hashes->size() == call_) row.hashes->push_back(hash);
  if ((*row.hashes)[call_] == hash) return;
  if (first_ && std::pair(first_->position, first_call_) <= std::pair(row.position, call_)) return;
  first_ = {row.position, at_layer, std::string(op)};
  first_call_ = call_;
}

}  // namespace lockstep
