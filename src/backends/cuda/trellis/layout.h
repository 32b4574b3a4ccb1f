// How EXL3's matrices lie in GPU memory. All that a bank needs is in its own bytes, so an expert can be moved whole: a
// list of its parts, and then each part's tiles and its F16 scales, the inputs' first.
//
// Tiles lie as [tile of outputs][tile of inputs]. A unit is eight of them: 16 outputs by a run of 128 inputs. The
// words of each four tiles are interleaved, so one load gets the same word of all four.
#pragma once

#include <cstdint>

#include "checkpoint/formats/trellis.h"

namespace lockstep::cuda {

inline constexpr int kMostTrellisParts = 8;

struct alignas(16) TrellisSlot {
  uint32_t offset = 0;  // in the bank
  int first_row = 0;    // among the outputs
  int rows = 0;
  TrellisForm form;

  [[nodiscard]] LOCKSTEP_HOST_DEVICE int runs() const { return ceil_div(rows, kTurnedValues); }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE int unit_bytes() const { return 32 * form.tile_words(); }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE size_t scales_offset(int input_runs) const {
    return offset + size_t{8} * runs() * input_runs * unit_bytes();
  }
  [[nodiscard]] size_t end(int input_runs) const {
    return scales_offset(input_runs) + size_t{2} * kTurnedValues * (input_runs + runs());
  }
};

inline constexpr int kTrellisListBytes = kMostTrellisParts * sizeof(TrellisSlot);

// In a Packed whose one unit is a whole bank. Its slices are of runs of inputs.
struct TrellisShape {
  int runs = 0;  // of outputs: of all parts together, or of a gate
  int parts = 0;
  bool is_gated = false;  // two parts, which make the same outputs
};

}  // namespace lockstep::cuda
