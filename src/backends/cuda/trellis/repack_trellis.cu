#include "backends/cuda/trellis/trellis.h"
#include "backends/cuda/weights/stored.cuh"

namespace lockstep::cuda {
namespace {

// A thread moves one word.
struct RepackTrellis : LoadKernel {
  const StoredPart* parts;
  Packed packed;

  __device__ void run(Turn turn) const {
    turn.wait();
    const StoredPart& part = parts[blockIdx.y];
    const TrellisSlot slot = part.placement.slot;
    std::byte* bank = packed.unit_at(part.placement.bank, 0, 0);
    if (index() == 0) reinterpret_cast<TrellisSlot*>(bank)[part.placement.part] = slot;
    const auto word = [](const uint8_t* bytes, int64_t at) { return reinterpret_cast<const uint32_t*>(bytes)[at]; };
    const int input_runs = ceil_div(part.columns, kTurnedValues);
    const int words = slot.form.tile_words();
    const int64_t tile = index() / (4 * words) * 4 + index() % 4;
    const int input_tiles = 8 * input_runs;
    const int output_tiles = 8 * slot.runs();
    const int64_t past = index() - int64_t{input_tiles} * output_tiles * words;
    uint32_t& to = reinterpret_cast<uint32_t*>(bank + slot.offset)[index()];
    if (past < 0) {
      const int stored_tiles = 8 * ceil_div(part.stored_rows, kTurnedValues);
      const int64_t stored_tile = tile % input_tiles * stored_tiles + part.rows_before / 16 + tile / input_tiles;
      to = word(part.codes, stored_tile * words + index() / 4 % words);
    } else if (past < 8 * input_tiles) {
      to = word(part.scales, past);
    } else if (past < 8 * (input_tiles + output_tiles)) {
      to = word(part.biases, past - 8 * input_tiles + part.rows_before / 2);
    }
  }
};

}  // namespace

void repack_trellis(Context& context, const StagedParts& parts, const Packed& packed) {
  size_t most = 0;
  for (const StoredPart& part : parts.on_host) {
    const TrellisSlot& slot = part.placement.slot;
    most = std::max(most, slot.end(ceil_div(part.columns, kTurnedValues)) - slot.offset);
  }
  launch(context, RepackTrellis{{}, parts.on_device, packed},
         LoadKernel::grid(static_cast<int64_t>(most / 4), parts.on_host.size()));
}

}  // namespace lockstep::cuda
