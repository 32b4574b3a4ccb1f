// Ops that only move rows: a thread for each eight columns.
#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/scaled_codes.cuh"
#include "backends/cuda/ops/ops.h"

namespace lockstep::cuda {
namespace {

struct RowKernel : Kernel {
  static constexpr int kThreads = 64;

  __device__ static int row() { return static_cast<int>(blockIdx.x); }
  __device__ static int column() { return static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * 8; }
  static dim3 grid(int rows, int width) { return dim3(rows, ceil_div(width / 8, kThreads)); }
};

template <bool GroupScales>
struct Embed : RowKernel {
  Packed table;
  const RowInfo* rows;
  TokenField field;
  RowsView out;
  RowsView pictures;

  template <Format F>
  __device__ Octet read(Token token) const {
    const std::byte* unit = table.unit_at(0, token / kTileRows, column() / kUnitColumns);
    const float scale = table.row_scale(0, token);
    Octet values;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const uint32_t pair = unpack_pair<F>(unit, token % kTileRows, column() % kUnitColumns / 8, c);
      values.at[2 * c] = low_float(pair) * scale;
      values.at[2 * c + 1] = high_float(pair) * scale;
    }
    return values;
  }

  __device__ Octet read_any(Token token) const {
    if constexpr (GroupScales) {
      const std::byte* unit = table.unit_at(0, token / kTileRows, column() / kScaledUnitColumns);
      Octet values;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values.at[i] = scaled_weight(table.layout, unit, token % kTileRows, column() % kScaledUnitColumns + i) *
                       table.row_scale(0, token);
      }
      return values;
    } else {
      return table.format == Format::kBf16    ? read<Format::kBf16>(token)
             : table.format == Format::kMxfp8 ? read<Format::kMxfp8>(token)
                                              : read<Format::kNvfp4>(token);
    }
  }

  [[nodiscard]] Footprint footprint() const { return {.writes = {out}}; }

  __device__ void run(Turn turn) const {
    turn.wait();
    if (column() >= table.columns) return;
    const RowInfo mine = rows[row()];
    const Token token = mine.segment == kNone ? 0 : field == TokenField::kToken ? mine.token : mine.next_token;
    const bool is_seen = !pictures.empty() && mine.picture_row != kNone;
    const Octet values = is_seen ? Octet::load(pictures.row(mine.picture_row) + column()) : read_any(token);
    for (int at = column(); at < out.width; at += table.columns) values.store(out.row(row()) + at);
  }
};

struct Gather : RowKernel {
  RowsView in;
  const int32_t* rows;
  int step;
  RowsView out;

  [[nodiscard]] Footprint footprint() const { return {.writes = {out}}; }

  __device__ void run(Turn turn) const {
    turn.wait();
    if (column() >= out.width) return;
    *reinterpret_cast<uint4*>(out.row(row()) + column()) =
        *reinterpret_cast<const uint4*>(in.row(rows[row() * step]) + column());
  }
};

}  // namespace

void run(Context& context, const op::Embed& call) {
  const auto& [table, batch, field, out, pictures] = call;
  if (bands_of(table).size() != 1) fail("embed: the table's parts must share one format");
  const Packed& packed = packed_of(table);
  const dim3 grid = RowKernel::grid(out.count, table.inputs());
  if (packed.has_group_scales())
    return launch(context, Embed<true>{{}, packed, batch.rows, field, out, pictures}, grid);
  launch(context, Embed<false>{{}, packed, batch.rows, field, out, pictures}, grid);
}

void run(Context& context, const op::Gather& call) {
  const auto& [in, rows, step, out] = call;
  launch(context, Gather{{}, in, rows, step, out}, RowKernel::grid(out.count, out.width));
}

}  // namespace lockstep::cuda
