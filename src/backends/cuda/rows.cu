// Ops that only move rows: a thread for each eight columns.
#include "backends/cuda/launch.cuh"
#include "backends/cuda/ops.h"
#include "backends/cuda/unpack.cuh"

namespace lockstep::cuda {
namespace {

struct RowKernel : Kernel {
  static constexpr int kThreads = 64;

  __device__ static int row() { return static_cast<int>(blockIdx.x); }
  __device__ static int column() { return static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * 8; }
  static dim3 grid(int rows, int width) { return dim3(rows, ceil_div(width / 8, kThreads)); }
};

struct Embed : RowKernel {
  Packed table;
  const Row* rows;
  TokenField field;
  Rows out;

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

  __device__ void run(Turn turn) const {
    turn.wait();
    if (column() >= table.columns) return;
    const Row mine = rows[row()];
    const Token token = mine.segment == kNone ? 0 : field == TokenField::kToken ? mine.token : mine.next_token;
    const Octet values = table.format == Format::kBf16    ? read<Format::kBf16>(token)
                         : table.format == Format::kMxfp8 ? read<Format::kMxfp8>(token)
                                                          : read<Format::kNvfp4>(token);
    for (int at = column(); at < out.width; at += table.columns) values.store(out.row(row()) + at);
  }
};

struct Gather : RowKernel {
  Rows in;
  const int32_t* rows;
  int step;
  Rows out;

  __device__ void run(Turn turn) const {
    turn.wait();
    if (column() >= out.width) return;
    *reinterpret_cast<uint4*>(out.row(row()) + column()) =
        *reinterpret_cast<const uint4*>(in.row(rows[row() * step]) + column());
  }
};

}  // namespace

void embed(Context& context, const Matrix& table, const Batch& batch, TokenField field, Rows out) {
  if (bands_of(table).size() != 1) fail("embed: the table's parts must share one format");
  launch(context, Embed{{}, packed_of(table), batch.rows, field, out}, RowKernel::grid(out.count, table.columns()));
}

void gather(Context& context, Rows in, const int32_t* rows, int step, Rows out) {
  launch(context, Gather{{}, in, rows, step, out}, RowKernel::grid(out.count, out.width));
}

}  // namespace lockstep::cuda
