#include "diagnostics/matrices/random_blocks.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "checkpoint/blocks/blocks.h"

namespace lockstep::contract {

// Any bytes are a block. Those are kept whose scales are near 1, and the matrix is drawn from some dozens of them.
std::vector<uint8_t> random_blocks(Dice& dice, MatrixSource& matrix, float deviation) {
  constexpr int kKinds = 61;
  const BlockFacts& facts = facts_of(matrix.block);
  matrix.format = matrix.block == kNvfp4Blocks   ? WeightFormat::kNvfp4
                  : matrix.block == kMxfp4Blocks ? WeightFormat::kMxfp4
                                                 : WeightFormat::kBlocks;
  const auto is_tame = [&](StoredFactors factors) {
    const auto near_one = [](uint32_t half) { return (half & 0x7FFF) >= 0x3400 && (half & 0x7FFF) < 0x4400; };
    if (matrix.format == WeightFormat::kMxfp4) return factors.scale >= 124 && factors.scale < 130;
    return matrix.format == WeightFormat::kNvfp4 ||
           (near_one(factors.scale) && (!facts.form.has_offsets || near_one(factors.offset)));
  };
  std::vector<uint8_t> kinds(static_cast<size_t>(kKinds) * facts.size_bytes + sizeof(uint64_t));
  for (int kind = 0; kind < kKinds;) {
    uint8_t* block = &kinds[static_cast<size_t>(kind) * facts.size_bytes];
    for (int at = 0; at < facts.size_bytes; at += sizeof(uint64_t)) {
      const uint64_t word = dice.next();
      memcpy(block + at, &word, sizeof word);
    }
    BlockUnpackers::visit(matrix.block, [&]<typename Type>(Type) { kind += is_tame(Type::scale(block, 0)) ? 1 : 0; });
  }
  std::vector<float> values(static_cast<size_t>(kKinds) * facts.columns);
  decode_blocks(matrix.block, reinterpret_cast<const std::byte*>(kinds.data()), values);
  const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
  matrix.global_scale =
      std::exp2(std::round(std::log2(deviation / std::sqrt(static_cast<float>(squares / std::ssize(values))))));

  std::vector<uint8_t> bytes(block_bytes(matrix.block, static_cast<size_t>(matrix.rows) * matrix.columns));
  for (size_t at = 0; at < bytes.size(); at += facts.size_bytes)
    std::copy_n(&kinds[static_cast<size_t>(dice.below(kKinds)) * facts.size_bytes], facts.size_bytes, &bytes[at]);
  return bytes;
}

std::vector<float> block_offsets(const MatrixSource& matrix, int row) {
  const BlockForm& form = facts_of(matrix.block).form;
  const auto zero = static_cast<float>(form.codes == BlockForm::Codes::kLinear ? form.zero : 128);
  std::vector<float> offsets(matrix.columns);
  for (int first = 0; matrix.format == WeightFormat::kBlocks && first < matrix.columns; first += kStripColumns) {
    const int columns = std::min(kStripColumns, matrix.columns - first);
    const size_t element = static_cast<size_t>(matrix.row_order.stored(row)) * matrix.columns + first;
    const Strip strip = unpack_strip(matrix.block, matrix.codes.mapped, element, columns);
    for (int column = 0; column < columns; ++column) {
      const GroupFactors factors = form.factors(strip.record, column / form.group);
      offsets[first + column] = (std::abs(factors.offset) + zero * std::abs(factors.scale)) * matrix.global_scale;
    }
  }
  return offsets;
}

}  // namespace lockstep::contract
