#include "backends/cpu/weights/trellis_part.h"

#include <utility>

#include "backends/cpu/weights/formats.h"

namespace lockstep {

void TrellisPart::fill_run(const MatrixSource& source, int run) const {
  const int words = form.tile_words();
  std::vector<uint32_t> stored(static_cast<size_t>(kRunTiles) * words);
  const size_t run_bytes = stored.size() * sizeof(uint32_t);
  const size_t first_run = source.rows_before / kTurnedValues;
  const size_t stored_runs = ceil_div(source.stored_rows(), kTurnedValues);
  uint32_t* to = square(run, 0);
  for (size_t tile = 0; std::cmp_less(tile, kRunTiles * input_runs()); ++tile) {
    read_source(source.codes, (tile * stored_runs + first_run + run) * run_bytes, run_bytes, stored.data());
    for (int at = 0; at < std::ssize(stored); ++at) *to++ = stored[at % kRunTiles * words + at / kRunTiles];
  }
  if (run > 0) return;
  read_source(source.scales, 0, size_t{2} * kTurnedValues * input_runs(), input_scales());
  read_source(source.biases, size_t{2} * source.rows_before, size_t{2} * kTurnedValues * runs(), output_scales());
}

}  // namespace lockstep
