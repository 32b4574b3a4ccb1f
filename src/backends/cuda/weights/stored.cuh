// What the kernels that pack matrices share: their grids, and reading a part as it is stored.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/weights/device_tables.cuh"
#include "backends/cuda/weights/repack.h"
#include "checkpoint/blocks/unpackers.h"
#include "checkpoint/formats/affine_view.h"

namespace lockstep::cuda {

// One thread for each of `count` things, of each of `parts`.
struct LoadKernel : Kernel {
  static constexpr int kThreads = 256;
  static constexpr bool kLoadsWeights = true;

  __device__ static int64_t index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
  static dim3 grid(int64_t count, size_t parts = 1) {
    return {static_cast<unsigned>(ceil_div<int64_t>(count, kThreads)), static_cast<unsigned>(parts)};
  }
};

// One row of a part, for the columns of one unit of one bank.
struct RowUnit {
  int row;          // among the stored ones
  int tile_row;     // where it goes
  std::byte* to;    // the unit
  int column;       // the first, in the part
  int columns;      // left in the bank from there
  int64_t element;  // the first

  // The part's columns are dealt over as many banks as they fill.
  LOCKSTEP_HOST_DEVICE static int64_t count(const StoredPart& part, const Packed& packed) {
    return int64_t{part.rows} * (part.columns / packed.columns) * packed.units;
  }

  __device__ RowUnit(const StoredPart& part, const Packed& packed, uint32_t index) {
    const uint32_t banks = part.columns / packed.columns;
    const auto unit = static_cast<int>(index % packed.units);
    const auto bank = static_cast<int>(index / packed.units % banks);
    const auto own_row = static_cast<int>(index / packed.units / banks);
    row = part.rows_before + own_row;
    const int packed_row = part.placement.packed_row(own_row, part.rows);
    tile_row = packed_row % kTileRows;
    to = packed.unit_at(part.placement.bank + bank, packed_row / kTileRows, unit);
    column = bank * packed.columns + unit * packed.unit_columns();
    columns = packed.columns - unit * packed.unit_columns();
    element = int64_t{part.row_order.stored(row)} * part.columns + column;
  }
};

// The grid for a kernel with `threads` for each RowUnit.
inline dim3 row_unit_grid(const StagedParts& parts, const Packed& packed, int threads) {
  int64_t most = 0;
  for (const StoredPart& part : parts.on_host) most = std::max(most, RowUnit::count(part, packed));
  return LoadKernel::grid(most * threads, parts.on_host.size());
}

// These two hold every unpacker, so each is compiled once.
__device__ __attribute__((noinline)) inline uint32_t stored_block_code(BlockType type, const uint8_t* blocks,
                                                                       int64_t element) {
  uint32_t code = 0;
  BlockUnpackers::visit(type, [&]<typename Type>(Type) { code = block_code<Type>(blocks, element); });
  return code;
}
__device__ __attribute__((noinline)) inline StoredFactors stored_block_factors(BlockType type, const uint8_t* blocks,
                                                                               int64_t element) {
  StoredFactors factors{};
  BlockUnpackers::visit(type, [&]<typename Type>(Type) { factors = block_factors<Type>(blocks, element); });
  return factors;
}
__device__ inline uint32_t stored_block_code(const StoredPart& part, int64_t element) {
  return stored_block_code(part.block, part.codes, element);
}
__device__ inline StoredFactors stored_block_factors(const StoredPart& part, int64_t element) {
  return stored_block_factors(part.block, part.codes, element);
}

struct BlockWeight {
  int code;
  GroupFactors factors;
};

__device__ inline BlockWeight block_weight(const StoredPart& part, int64_t element) {
  const BlockForm& form = part.form;
  const StripRecord record = make_record(form, 1, [&](int /*column*/) { return stored_block_factors(part, element); });
  // The first group's numbers are in the first three.
  const auto half = [&](int at) { return at == 0 ? record(0) : at == 1 ? record(1) : record(2); };
  const int place = static_cast<int>(element % form.code_columns());
  uint32_t code = stored_block_code(part, element - place);
  if (form.codes == BlockForm::Codes::kGrid) code = form.nibbles(kDeviceTables, code, half, 0) >> (4 * place) & 15;
  const bool is_linear = form.codes == BlockForm::Codes::kLinear;
  return {is_linear ? static_cast<int>(code) - form.zero : kDeviceTables.values[static_cast<int>(form.table)][code],
          form.factors(half, 0)};
}

// Of NVFP4 or MXFP4.
__device__ inline uint8_t fp4_code(const StoredPart& part, int64_t element) {
  if (part.block != BlockType::kPlain) return static_cast<uint8_t>(stored_block_code(part, element));
  return part.codes[element >> 1] >> ((element & 1) * 4) & 15;
}
__device__ inline uint8_t fp4_scale(const StoredPart& part, int64_t element) {
  if (part.block != BlockType::kPlain) return static_cast<uint8_t>(stored_block_factors(part, element).scale);
  return part.scales[element >> (part.format == WeightFormat::kMxfp4 ? 5 : 4)];
}

__device__ inline AffineView affine_view(const StoredPart& part) {
  return {part.codes, part.scales, part.biases,      part.packing, part.scale_type,
          part.bits,  part.group,  part.stored_rows, part.columns};
}

__device__ inline uint32_t stored_affine_code(const StoredPart& part, int64_t element) {
  if (!is_transposed(part.packing)) return affine_code(part.codes, part.bits, element);
  return affine_view(part).code(static_cast<int>(element / part.columns), static_cast<int>(element % part.columns));
}

// A weight before its row's scale; of those with group scales, the code.
__device__ inline Bf16 widened(const StoredPart& part, int64_t element) {
  switch (part.format) {
    case WeightFormat::kBf16:
      return reinterpret_cast<const Bf16*>(part.codes)[element];
    case WeightFormat::kF16:
      return to_bf16(f16_to_float(reinterpret_cast<const uint16_t*>(part.codes)[element]));
    case WeightFormat::kF32:
      return to_bf16(reinterpret_cast<const float*>(part.codes)[element]);
    case WeightFormat::kNvfp4:
      return to_bf16(e2m1_to_float(fp4_code(part, element)) * e4m3_to_float(fp4_scale(part, element)));
    case WeightFormat::kMxfp8:
      return to_bf16(e4m3_to_float(part.codes[element]) * e8m0_to_float(part.scales[element / 32]));
    case WeightFormat::kMxfp4:
      return to_bf16(e2m1_to_float(fp4_code(part, element)) * e8m0_to_float(fp4_scale(part, element)));
    case WeightFormat::kFp8:
    case WeightFormat::kBlockFp8:
      return to_bf16(e4m3_to_float(part.codes[element]));
    case WeightFormat::kBlocks:
      return to_bf16(static_cast<float>(block_weight(part, element).code));
    default:
      return to_bf16(static_cast<float>(stored_affine_code(part, element)));
  }
}

}  // namespace lockstep::cuda
