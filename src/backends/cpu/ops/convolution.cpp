#include "backends/cpu/ops/convolution.h"

#include <algorithm>

#include "backends/cpu/simd/vectors.h"

namespace lockstep {

Bf16* Convolution::ring_row(int slot, int position) const {
  return reinterpret_cast<Bf16*>(slot_part(batch_.memory, offset_, slot) +
                                 position % depth() * log_row_bytes(inputs_.width));
}

const Bf16* Convolution::input_at(const Segment& segment, int position) const {
  const int own = position - segment.position;
  if (own >= 0) return inputs_.row(segment.first_row + own);
  const int pending = own + segment.pending_rows;
  if (pending < 0) return ring_row(segment.slot, position);
  return reinterpret_cast<const Bf16*>(log_part(batch_.memory, offset_, segment.pending_log_row + pending));
}

void Convolution::apply(const float* weights, const Segment& segment, int row, float* out) const {
  const int64_t channels = inputs_.width;
  std::fill_n(out, channels, 0.0F);
  for (int tap = 0; tap < kConvolutionTaps; ++tap) {
    const int position = segment.position + row - segment.first_row - depth() + tap * dilation_;
    if (position < 0) continue;
    const Bf16* input = input_at(segment, position);
    for (int64_t at = 0; at < channels; ++at) out[at] += weights[at * kConvolutionTaps + tap] * to_float(input[at]);
  }
  silu_all(out, inputs_.width);
}

void Convolution::save(const Segment& segment, int end_position, int slot) const {
  for (int position = std::max(0, end_position - depth()); position < end_position; ++position) {
    const Bf16* input = input_at(segment, position);
    Bf16* kept = ring_row(slot, position);
    if (kept != input) std::copy_n(input, inputs_.width, kept);
  }
}

void Convolution::commit(const Segment& segment) const {
  for (int own = 0; own < segment.rows; ++own) {
    const int row = segment.first_row + own;
    if (own >= segment.committed_rows) {
      memcpy(log_part(batch_.memory, offset_, segment.log_row + own - segment.committed_rows), inputs_.row(row),
             inputs_.width * sizeof(Bf16));
    } else if (batch_.rows[row].snapshot_slot != kNone) {
      save(segment, segment.position + own + 1, batch_.rows[row].snapshot_slot);
    }
  }
  if (segment.pending_rows + segment.committed_rows > 0) {
    save(segment, segment.position + segment.committed_rows, segment.slot);
  }
}

}  // namespace lockstep
