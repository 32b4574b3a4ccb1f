#include <algorithm>

#include "backends/cuda/ops/ops.h"
#include "backends/cuda/screen/screen.h"
#include "backends/cuda/screen/screen_product.cuh"
#include "backends/cuda/screen/screen_refine.cuh"

namespace lockstep::cuda {
namespace {

class ScreenMatrix final : public Matrix {
 public:
  ScreenMatrix(const Matrix& full, RunKind kind)
      : Matrix(full.outputs(), full.inputs()), packed{.tiles = packed_of(full).tiles, .units = packed_of(full).units} {
    if (kind == RunKind::kDry) return;
    memory_ = allocate_device(size_bytes());
    packed.codes = memory_.data();
    packed.rows = reinterpret_cast<ScreenRow*>(packed.codes + code_bytes());
  }

  [[nodiscard]] size_t size_bytes() const override {
    return code_bytes() + sizeof(ScreenRow) * kTileRows * packed.tiles;
  }

  PackedScreen packed;

 private:
  [[nodiscard]] size_t code_bytes() const { return size_t{PackedScreen::kUnitBytes} * packed.tiles * packed.units; }

  Buffer memory_;
};

// False, with nothing launched, if the tokens leave no room for the weights.
template <int Fours>
bool bound_logits(Context& context, const PackedScreen& packed, RowsView in, RowsView lower, RowsView upper) {
  using K = screen::BoundLogits<Fours>;
  constexpr int kUnitsBytes = K::kWarps * PackedScreen::kUnitBytes;  // one for each warp
  const int ring_offset = round_up(K::kInputOffset + 2 * in.count * K::line_bytes(packed.units), 128);
  const int room = (context.hopper() ? K::kHopperSharedBytes : K::kMaxSharedBytes) - ring_offset;
  const int ring_units = std::min(room / kUnitsBytes, 16);
  if (ring_units < 2) return false;
  const int stage_units = ceil_div(ring_units, K::kMostStages);
  const int stages = ring_units / stage_units;
  launch(context, K{{}, packed, in, lower, upper, ring_offset, stages, stage_units},
         std::min(context.multiprocessors(), packed.tiles),
         std::max(ring_offset + stages * stage_units * kUnitsBytes, context.alone_bytes()));
  return true;
}

}  // namespace

MatrixPtr make_screen(Context& context, const Matrix& full, RunKind kind) {
  const Packed& weights = packed_of(full);
  if (bands_of(full).size() != 1 || !weights.is_unscaled_bf16()) return nullptr;
  auto copy = std::make_unique<ScreenMatrix>(full, kind);
  if (kind == RunKind::kDry) return copy;
  using K = screen::CopyToScreen;
  launch(context, K{{}, weights, copy->packed}, ceil_div(weights.tiles, K::kThreads / 32));
  return copy;
}

void run(Context& context, const op::ScreenLogits& call) {
  using screen::BoundScores;
  using screen::RefineLogits;
  const auto& [matrix, copy, sampling, in, out] = call;
  const Packed& weights = packed_of(matrix);
  const int groups = ceil_div(out.width, sampler::kTileColumns);
  const auto all_groups = static_cast<size_t>(in.count) * groups;
  const screen::Scores scores{context.scratch<float>(all_groups),
                              context.scratch<float>(all_groups * sampler::kTileColumns / 2), groups};
  const RowsView upper = context.scratch_rows(in.count, out.width);
  const size_t refining_bytes = sizeof(RefineLogits::Shared) + in.count * RefineLogits::line_bytes(weights.units);
  const auto bound = in.count <= 4 ? bound_logits<1> : in.count <= 8 ? bound_logits<2> : bound_logits<4>;
  if (refining_bytes > RefineLogits::kMaxSharedBytes ||
      !bound(context, static_cast<const ScreenMatrix&>(copy).packed, in, out, upper)) {
    return run(context, op::Linear{matrix, in, out});
  }
  launch(context, BoundScores{{}, sampling, out, upper, scores}, dim3(ceil_div(groups, BoundScores::kWarps), in.count));
  launch(context, RefineLogits{{}, weights, sampling, scores, in, out}, ceil_div(weights.tiles, RefineLogits::kTiles),
         refining_bytes);
}

}  // namespace lockstep::cuda
