// The causal convolution of DeltaNet and of the n-gram layer, and the rows that it remembers between passes.
#pragma once

#include "ops/weights.h"

namespace lockstep {

inline std::byte* slot_part(const LaneMemory& memory, const LayerBytes& offset, int slot) {
  return memory.slots + slot * memory.slot_bytes + offset.slot;
}

inline std::byte* log_part(const LaneMemory& memory, const LayerBytes& offset, int log_row) {
  return memory.log + log_row * memory.log_row_bytes + offset.log_row;
}

// The layer's part of a slot starts with a ring of the last committed inputs, each at its position modulo the depth.
// Its part of a log row starts with that row's input.
class Convolution {
 public:
  static size_t log_row_bytes(int channels) { return round_up<size_t>(channels * sizeof(Bf16), 64); }
  static size_t slot_bytes(int channels, int dilation) {
    return log_row_bytes(channels) * dilation * (kConvolutionTaps - 1);
  }

  Convolution(const Batch& batch, const LayerBytes& offset, RowsView inputs, int dilation)
      : batch_(batch), offset_(offset), inputs_(inputs), dilation_(dilation) {}

  // out = silu(the convolution at one of the segment's rows).
  void apply(const float* weights, const Segment& segment, int row, float* out) const;
  // Writes a segment's snapshots, log rows and slot. Call it once every row has been applied.
  void commit(const Segment& segment) const;

 private:
  [[nodiscard]] int depth() const { return dilation_ * (kConvolutionTaps - 1); }
  [[nodiscard]] Bf16* ring_row(int slot, int position) const;
  [[nodiscard]] const Bf16* input_at(const Segment& segment, int position) const;
  void save(const Segment& segment, int end_position, int slot) const;

  Batch batch_;
  LayerBytes offset_;
  RowsView inputs_;
  int dilation_;
};

}  // namespace lockstep
