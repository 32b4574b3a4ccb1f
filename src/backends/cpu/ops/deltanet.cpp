// Rows first become steps: queries, keys, values, decays and strengths in fp32. A task then walks one segment's steps
// in order, for a tile of one head's state that fits the first cache. A log row holds its step, so a pending row is
// applied with the very numbers that it was first run with.
#include <algorithm>
#include <cmath>

#include "backends/cpu/ops/convolution.h"
#include "backends/cpu/ops/ops.h"
#include "backends/cpu/simd/simd.h"
#include "backends/cpu/simd/vectors.h"
#include "base/error.h"
#include "base/portable_math.h"

namespace lockstep {
namespace {

struct DeltaShape {
  explicit DeltaShape(const DeltaNet& layer)
      : keys(layer.key_heads * layer.key_width),
        values(layer.value_heads * layer.value_width),
        channels(2 * keys + values),
        step_floats(channels + 2 * layer.value_heads + kStateTileColumns),
        head_tiles(ceil_div(layer.value_width, kStateTileColumns)),
        tile_floats(layer.key_width * kStateTileColumns) {}

  int keys;
  int values;
  int channels;
  int step_floats;  // padded, since a head's last tile reads past its values; those columns are never used
  int head_tiles;
  int tile_floats;
};

// The C library's functions may differ from one version to the next.
double exp_of_any_sign(double x) {
  if (std::isnan(x)) return x;
  return x <= 0 ? portable_exp(x) : 1 / portable_exp(-x);
}

double softplus(double x) { return x < 40 ? portable_log(1 + exp_of_any_sign(x)) : x; }

class DeltaPass {
 public:
  DeltaPass(const DeltaNet& layer, const Batch& batch, RowsView projected, Grid<float> steps, Grid<float> reads)
      : layer_(layer),
        shape_(layer),
        batch_(batch),
        projected_(projected),
        convolution_(batch, layer.offset, projected.columns(0, shape_.channels), 1),
        steps_(steps),
        reads_(reads) {}

  void make_step(const Segment& segment, int row) const {
    float* step = steps_[row];
    convolution_.apply(layer_.convolution.data<float>(), segment, row, step);
    const int width = layer_.key_width;
    for (int at = 0; at < 2 * shape_.keys; at += width) {
      const float length = std::sqrt(simd().dot(step + at, step + at, width) + 1e-6F);
      scale_all(step + at, width, 1 / (at < shape_.keys ? length * std::sqrt(static_cast<float>(width)) : length));
    }
    const int heads = layer_.value_heads;
    float* decays = step + shape_.channels;
    widen(projected_.row(row) + shape_.channels + shape_.values, 2 * heads, decays);
    for (int head = 0; head < heads; ++head) {
      decays[head] = static_cast<float>(-exp_of_any_sign(layer_.a_log.data<float>()[head]) *
                                        softplus(decays[head] + layer_.dt_bias.data<float>()[head]));
    }
    simd().exp(decays, heads);
    simd().sigmoid(decays + heads, heads);
    std::fill_n(decays + heads + heads, kStateTileColumns, 0.0F);
  }

  void walk(const Segment& segment, int tile, float* state) const {
    if (segment.rows + segment.pending_rows == 0) return;
    const auto save = [&](int slot) { std::copy_n(state, shape_.tile_floats, stored_tile(slot, tile)); };
    if (segment.position == segment.pending_rows) {
      std::fill_n(state, shape_.tile_floats, 0.0F);
    } else {
      std::copy_n(stored_tile(segment.slot, tile), shape_.tile_floats, state);
    }
    float unused[kStateTileColumns];
    for (int pending = 0; pending < segment.pending_rows; ++pending) {
      advance(logged_step(segment.pending_log_row + pending), tile, state, unused);
    }
    if (segment.committed_rows == 0 && segment.pending_rows > 0) save(segment.slot);
    for (int own = 0; own < segment.rows; ++own) {
      const int row = segment.first_row + own;
      advance(steps_[row], tile, state, reads_[row] + tile * kStateTileColumns);
      if (own < segment.committed_rows && batch_.rows[row].snapshot_slot != kNone) save(batch_.rows[row].snapshot_slot);
      if (own + 1 == segment.committed_rows) save(segment.slot);
    }
  }

  void commit(const Segment& segment) const {
    convolution_.commit(segment);
    for (int own = segment.committed_rows; own < segment.rows; ++own) {
      std::copy_n(steps_[segment.first_row + own], shape_.step_floats,
                  logged_step(segment.log_row + own - segment.committed_rows));
    }
  }

  void gate_output(int row, float* gates, Bf16* out) const {
    widen(projected_.row(row) + shape_.channels, shape_.values, gates);
    if (layer_.sigmoid_gate) {
      simd().sigmoid(gates, shape_.values);
    } else {
      silu_all(gates, shape_.values);
    }
    const int width = layer_.value_width;
    for (int head = 0; head < layer_.value_heads; ++head) {
      float* read = reads_[row] + head * shape_.head_tiles * kStateTileColumns;
      normalize(read, width, layer_.norm.weight.data<float>(), layer_.norm.epsilon);
      for (int at = 0; at < width; ++at) gates[head * width + at] *= read[at];
      narrow(gates + head * width, width, out + layer_.place_of(head) * width);
    }
  }

 private:
  [[nodiscard]] float* stored_tile(int slot, int tile) const {
    std::byte* tiles = slot_part(batch_.memory, layer_.offset, slot) + Convolution::slot_bytes(shape_.channels, 1);
    return reinterpret_cast<float*>(tiles) + tile * shape_.tile_floats;
  }

  [[nodiscard]] float* logged_step(int log_row) const {
    return reinterpret_cast<float*>(log_part(batch_.memory, layer_.offset, log_row) +
                                    Convolution::log_row_bytes(shape_.channels));
  }

  void advance(const float* step, int tile, float* state, float* read) const {
    const int head = tile / shape_.head_tiles;
    const float* query = step + head / (layer_.value_heads / layer_.key_heads) * layer_.key_width;
    const int value = 2 * shape_.keys + head * layer_.value_width + tile % shape_.head_tiles * kStateTileColumns;
    const float* decay = step + shape_.channels + head;
    simd().delta_step({query, query + shape_.keys, step + value, *decay, decay[layer_.value_heads]}, layer_.key_width,
                      state, read);
  }

  const DeltaNet& layer_;
  DeltaShape shape_;
  Batch batch_;
  RowsView projected_;
  Convolution convolution_;
  Grid<float> steps_;
  Grid<float> reads_;
};

}  // namespace

LayerBytes cpu_layer_bytes(const DeltaNet& layer) {
  if (layer.key_heads < 1 || layer.value_heads % layer.key_heads != 0) {
    fail("deltanet: expected value heads that are a multiple of the {} key heads, found {}", layer.key_heads,
         layer.value_heads);
  }
  const DeltaShape shape(layer);
  const size_t state_bytes = sizeof(float) * layer.value_heads * shape.head_tiles * shape.tile_floats;
  return {whole_layer_bytes(Convolution::slot_bytes(shape.channels, 1) + state_bytes),
          whole_layer_bytes(Convolution::log_row_bytes(shape.channels) + sizeof(float) * shape.step_floats), 0};
}

void cpu_run(Context& work, const op::Recur& call) {
  const auto& [layer, batch, projected, out] = call;
  const DeltaShape shape(layer);
  const int tiles = layer.value_heads * shape.head_tiles;
  const Grid<float> steps = work.take<float>(batch.row_count, shape.step_floats);
  const Grid<float> reads = work.take<float>(batch.row_count, tiles * kStateTileColumns);
  const Grid<float> scratch = work.take_per_thread<float>(std::max(shape.tile_floats, shape.values));
  const Segment** owners = work.take<const Segment*>(1, batch.row_count).data;
  if (work.reserving) return;

  // The batch may list only some of its rows' segments, and the other rows are then left alone.
  std::fill_n(owners, batch.row_count, nullptr);
  for (const Segment& segment : std::span(batch.segments, batch.segment_count)) {
    std::fill_n(owners + segment.first_row, segment.rows, &segment);
  }
  const DeltaPass pass(layer, batch, projected, steps, reads);
  work.pool.run(batch.row_count, int64_t{8} * shape.channels, [&](int row, int /*thread*/) {
    if (owners[row] != nullptr) pass.make_step(*owners[row], row);
  });
  const int64_t walk_cycles = int64_t{shape.tile_floats} * (1 + batch.row_count / std::max(batch.segment_count, 1)) / 2;
  work.pool.run(batch.segment_count * tiles, walk_cycles,
                [&](int task, int thread) { pass.walk(batch.segments[task / tiles], task % tiles, scratch[thread]); });
  work.pool.run(batch.segment_count, shape.channels,
                [&](int segment, int /*thread*/) { pass.commit(batch.segments[segment]); });
  work.pool.run(batch.row_count, int64_t{4} * shape.values, [&](int row, int thread) {
    if (owners[row] != nullptr) pass.gate_output(row, scratch[thread], out.row(row));
  });
}

}  // namespace lockstep
