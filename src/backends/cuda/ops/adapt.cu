// Adapters' changes to a product. The kernel starts beside that product, whose input is all that it needs until it adds
// its result, so a small pass pays for little more than that addition.
//
// A block takes sixteen rows and some columns of one part. It makes the rows' low-rank values itself: each warp sums
// every eighth run of 32 inputs, and the warps' sums are added in order.
#include "backends/cuda/ops/adapt.h"

#include "backends/cuda/experts/combine.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/output.cuh"
#include "backends/cuda/ops/ops.h"

namespace lockstep::cuda {
namespace {

constexpr int kAdaptWarps = 8;
constexpr int kAdaptRows = 16;
constexpr int kWarpColumns = 32;

enum class Ending : int32_t {
  kAdd,
  kGate,     // a block takes the same columns of both parts, adds to their fp32 `sums`, and writes silu(gate) * up
  kCombine,  // `out` is a shared expert's, and is only read
};

template <Ending How>
struct Adapt : Kernel {
  static constexpr bool kGates = How == Ending::kGate;
  static constexpr int kThreads = kAdaptWarps * 32;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr int kParts = kGates ? 2 : 1;
  Adaptation adaptation;
  const RowInfo* rows;
  RowsView in;
  RowsView out;
  const float* sums;    // [rows][2 * out.width]: eight gates, then their ups
  bool are_sums_ready;  // before its wait
  ExpertOutputs outputs;
  int block_columns;

  struct Shared {
    float partial[kAdaptWarps][kAdaptRows][kRankStep];
    alignas(8) Bf16 low[kParts][kAdaptRows][kMostRank + 16];
    int adapters[kAdaptRows];
  };

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {rows, in, are_sums_ready ? sums : nullptr, outputs.routing.logits},
            .writes = {How == Ending::kCombine ? outputs.out : out},
            .releases_early = true};
  }

  // Calls work(adapter) for each of the rows' adapters, once.
  template <typename Work>
  __device__ static void each_adapter(const Shared& shared, Work work) {
    const int own = shared.adapters[thread_in_warp() % kAdaptRows];
    for (unsigned left = __ballot_sync(kWholeWarp, own != kNone); left != 0;) {
      const int adapter = __shfl_sync(kWholeWarp, own, __ffs(static_cast<int>(left)) - 1);
      left &= ~__ballot_sync(kWholeWarp, own == adapter);
      work(adapter);
    }
  }

  // All of an adapter's weights leave the GPU's memory at once, in place of one batch of loads after another.
  __device__ static void prefetch(const Bf16* from, int count) {
    for (int i = 64 * thread_index(); i < count; i += 64 * kThreads) prefetch_to_l2(from + i);
  }

  // Both operands are read 16 bytes at a time, which orders a sum's terms in the same way in both.
  // With up to eight rows, registers hold the loads of more runs at once.
  template <bool FewRows>
  __device__ __forceinline__ void make_low(Shared& shared, int first_row, const LowRank& change, int adapter,
                                           int place) const {
    constexpr int kRunsAtOnce = FewRows ? 8 : 5;
    const int g = thread_in_warp() / 4;
    const int c = thread_in_warp() % 4;
    const Bf16* inputs[] = {in.row(min(first_row + g, in.count - 1)), in.row(min(first_row + g + 8, in.count - 1))};
    for (int rank = 0; rank < change.rank; rank += kRankStep) {
      const Bf16* weights = change.down + int64_t{rank + g} * in.width;
      float totals[2][4] = {};
      for (int first = warp_index() * 32; first < in.width; first += kRunsAtOnce * kAdaptWarps * 32) {
        uint4 runs[kRunsAtOnce][4];
        const Bf16* sources[] = {inputs[0], inputs[1], weights, weights + 8 * in.width};
#pragma unroll
        for (int i = 0; i < 4 * kRunsAtOnce; ++i) {
          const int column = first + i / 4 * kAdaptWarps * 32 + 8 * c;
          const bool is_present = column < in.width && !(FewRows && i % 4 == 1);
          runs[i / 4][i % 4] = is_present ? *reinterpret_cast<const uint4*>(sources[i % 4] + column) : uint4{};
        }
#pragma unroll
        for (int i = 0; i < 2 * kRunsAtOnce; ++i) {
          const uint4& upper = runs[i / 2][0];
          const uint4& lower = runs[i / 2][1];
          const uint4& own = runs[i / 2][2 + i % 2];
          multiply_add(totals[i % 2], {upper.x, lower.x, upper.y, lower.y}, own.x, own.y);
          multiply_add(totals[i % 2], {upper.z, lower.z, upper.w, lower.w}, own.z, own.w);
        }
      }
#pragma unroll
      for (int i = 0; i < 8; ++i)
        shared.partial[warp_index()][g + i / 2 % 2 * 8][i / 4 * 8 + 2 * c + i % 2] = totals[i / 4][i % 4];
      __syncthreads();
      const int row = thread_index() / kRankStep;
      float total = 0;
#pragma unroll
      for (int warp = 0; warp < kAdaptWarps; ++warp) total += shared.partial[warp][row][thread_index() % kRankStep];
      if (shared.adapters[row] == adapter) shared.low[place][row][rank + thread_index() % kRankStep] = to_bf16(total);
      __syncthreads();
    }
  }

  // The changes of eight columns, for rows g and g + 8. Returns a bit for each of those rows that has one.
  __device__ unsigned expand(const Shared& shared, int part, int place, int column, Octet (&changes)[2]) const {
    const int g = thread_in_warp() / 4;
    const int c = thread_in_warp() % 4;
    const int last = adaptation.starts[part + 1] - adaptation.starts[part] - 1;
    unsigned changed = 0;
    each_adapter(shared, [&](int adapter) {
      const LowRank change = adaptation.change(adapter, part);
      float totals[4][4] = {};
      for (int rank = 4 * c; rank < change.rank; rank += kRankStep) {
        const uint2 upper = *reinterpret_cast<const uint2*>(&shared.low[place][g][rank]);
        const uint2 lower = *reinterpret_cast<const uint2*>(&shared.low[place][g + 8][rank]);
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          const int64_t output = min(column + g / 2 * 8 + 2 * pair + g % 2, last);
          const uint2 own = *reinterpret_cast<const uint2*>(change.up + output * change.rank + rank);
          multiply_add(totals[pair], {upper.x, lower.x, upper.y, lower.y}, own.x, own.y);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (change.rank == 0 || shared.adapters[g + 8 * half] != adapter) continue;
        changed |= 1U << half;
#pragma unroll
        for (int i = 0; i < 8; ++i) changes[half].at[i] = change.scale * totals[i / 2][2 * half + i % 2];
      }
    });
    return changed;
  }

  __device__ static void add_to(Bf16* to, int count, const Octet& change) {
    if (count >= 8 && reinterpret_cast<uintptr_t>(to) % 16 == 0) return Octet::load(to).plus(1, change).store(to);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < count) to[i] = to_bf16(to_float(to[i]) + change.at[i]);
    }
  }

  __device__ void run(Turn turn) const {
    __shared__ Shared shared;
    turn.release_early();
    const int first_row = static_cast<int>(blockIdx.y) * kAdaptRows;
    int part = 0;
    int first = static_cast<int>(blockIdx.x) * block_columns;
    const auto width = [&] { return adaptation.starts[part + 1] - adaptation.starts[part]; };
    for (; first >= width(); ++part) first -= round_up(width(), block_columns);
    if (const int row = first_row + thread_index(); thread_index() < kAdaptRows)
      shared.adapters[thread_index()] = row < in.count ? rows[row].adapter : kNone;
    // The first adapters' entries are on their way meanwhile.
    if (warp_index() == 1) prefetch_to_l2(adaptation.changes + (thread_in_warp() % 4 * adaptation.stride + part));
    __syncthreads();
    const int end = min(first + block_columns, width());
    each_adapter(shared, [&](int adapter) {
      for (int place = 0; place < kParts; ++place) {
        const LowRank change = adaptation.change(adapter, part + place);
        prefetch(change.down, change.rank * in.width);
        prefetch(change.up + int64_t{first} * change.rank, (end - first) * change.rank);
      }
      for (int place = 0; place < kParts; ++place) {
        const LowRank change = adaptation.change(adapter, part + place);
        if (!kGates && in.count - first_row <= 8) {
          make_low<true>(shared, first_row, change, adapter, place);
        } else {
          make_low<false>(shared, first_row, change, adapter, place);
        }
      }
    });

    const int own_first = first + warp_index() * kWarpColumns;
    if (own_first >= end) return turn.wait();
    for (int start = own_first; start < end; start += kAdaptWarps * kWarpColumns) {
      Octet changes[kParts][2];
      unsigned changed[kParts];
#pragma unroll
      for (int place = 0; place < kParts; ++place)
        changed[place] = expand(shared, part + place, place, start, changes[place]);
      const int column = start + thread_in_warp() % 4 * 8;
      const auto row_of = [&](int half) { return first_row + thread_in_warp() / 4 + 8 * half; };
      const auto is_inside = [&](int half) { return row_of(half) < in.count && column < end; };
      if constexpr (How == Ending::kCombine) {
        Combination<uint4> own(outputs, min(row_of(0), in.count - 1), column);
        if (start == own_first) turn.wait();
        if (!is_inside(0)) continue;
        const uint4 plain = *reinterpret_cast<const uint4*>(out.row(row_of(0)) + column);
        own.write([&] {
          const uint4 bits = (changed[0] & 1) != 0 ? Octet::unpack(plain).plus(1, changes[0][0]).pack() : plain;
          return Combination<uint4>::Words{{bits.x, bits.y, bits.z, bits.w}};
        });
        continue;
      }
      if (start == own_first && !are_sums_ready) turn.wait();
      if constexpr (kGates) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (!is_inside(half)) continue;
          Octet values[kParts];
#pragma unroll
          for (int place = 0; place < kParts; ++place) {
            values[place] = Octet::load(sums + 2 * (int64_t{row_of(half)} * out.width + column) + 8 * place);
            if ((changed[place] >> half & 1) != 0) values[place] = values[place].plus(1, changes[place][half]);
          }
#pragma unroll
          for (int i = 0; i < 8; ++i) changes[0][half].at[i] = gated(values[0].at[i], values[1].at[i]);
        }
        if (start == own_first && are_sums_ready) turn.wait();
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (!is_inside(half)) continue;
        if constexpr (kGates) {
          changes[0][half].store(out.row(row_of(half)) + column);
        } else if ((changed[0] >> half & 1) != 0) {
          add_to(out.row(row_of(half)) + adaptation.starts[part] + column, end - column, changes[0][half]);
        }
      }
    }
  }
};

// Each block makes the low-rank values again, so many rows get wide blocks. That changes no bit.
template <Ending How>
void launch_adapt(Context& context, Adapt<How> kernel) {
  const int row_blocks = ceil_div(kernel.in.count, kAdaptRows);
  kernel.block_columns = round_up(ceil_div(kernel.out.width, std::max(context.multiprocessors() / row_blocks, 1)),
                                  kAdaptWarps * kWarpColumns);
  const Adaptation& adaptation = kernel.adaptation;
  int blocks = 0;
  for (int part = 0; part < (How == Ending::kGate ? 1 : adaptation.parts); ++part)
    blocks += ceil_div(adaptation.starts[part + 1] - adaptation.starts[part], kernel.block_columns);
  launch(context, kernel, dim3(blocks, row_blocks));
}

}  // namespace

void run(Context& context, const op::Adapt& call) {
  launch_adapt<Ending::kAdd>(context, {{}, call.adaptation, call.batch.rows, call.in, call.out});
}

void adapt_and_combine(Context& context, const Adaptation& adaptation, RowsView in, const ExpertOutputs& outputs) {
  launch_adapt<Ending::kCombine>(context,
                                 {{}, adaptation, outputs.routing.rows, in, outputs.shared, nullptr, false, outputs});
}

Product ungated_product(Context& context, const Mlp& mlp, RowsView in, RowsView hidden) {
  const int width = 2 * hidden.width;
  auto* sums = context.scratch<float>(static_cast<size_t>(in.count) * width);
  return {packed_of(*mlp.gate_up), in, {Output::Kind::kFloat, sums, width, width}};
}

void adapt_and_gate(Context& context, const Mlp& mlp, const RowInfo* rows, const Product& ungated, RowsView hidden,
                    bool has_ended) {
  launch_adapt<Ending::kGate>(
      context,
      {{}, *mlp.gate_up_adaptation, rows, ungated.in, hidden, static_cast<const float*>(ungated.out.data), has_ended});
}

void adapt_gate_up(Context& context, const Mlp& mlp, const Batch& batch, RowsView in, RowsView hidden) {
  constexpr int kMostSums = 1 << 24;
  const int step = std::min(in.count, std::max(kMostSums / (2 * hidden.width), 1));
  Product product = ungated_product(context, mlp, in.run(0, step), hidden);
  for (int first = 0; first < in.count; first += step) {
    product.in = in.run(first, std::min(step, in.count - first));
    multiply(context, {&product, 1});
    adapt_and_gate(context, mlp, batch.rows + first, product, hidden.run(first, product.in.count), false);
  }
}

}  // namespace lockstep::cuda
