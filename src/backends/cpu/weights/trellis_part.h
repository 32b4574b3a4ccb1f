#pragma once

#include "checkpoint/source.h"

namespace lockstep {

inline constexpr int kRunTiles = kTurnedValues / 16;

// One stored EXL3 matrix. A vector takes the same word of the eight tiles of a run of outputs, so its words lie as
// [run of outputs][tile of inputs][word][tile of the run]. Its F16 scales follow, the inputs' first.
struct TrellisPart {
  TrellisForm form;
  std::byte* data = nullptr;
  int first_row = 0;
  int rows = 0;
  int columns = 0;

  static TrellisPart of(const MatrixSource& source) {
    return {source.trellis, nullptr, 0, source.rows, source.columns};
  }

  [[nodiscard]] int runs() const { return ceil_div(rows, kTurnedValues); }
  [[nodiscard]] int input_runs() const { return ceil_div(columns, kTurnedValues); }
  [[nodiscard]] size_t square_bytes() const { return size_t{4} * kRunTiles * kRunTiles * form.tile_words(); }
  [[nodiscard]] size_t size_bytes() const {
    return square_bytes() * runs() * input_runs() + size_t{2} * kTurnedValues * (runs() + input_runs());
  }

  [[nodiscard]] uint32_t* square(int run, int input_run) const {
    return reinterpret_cast<uint32_t*>(data + square_bytes() * (static_cast<size_t>(run) * input_runs() + input_run));
  }
  [[nodiscard]] uint16_t* input_scales() const { return reinterpret_cast<uint16_t*>(square(runs(), 0)); }
  [[nodiscard]] uint16_t* output_scales() const { return input_scales() + ptrdiff_t{input_runs()} * kTurnedValues; }

  void fill_run(const MatrixSource& source, int run) const;
};

}  // namespace lockstep
