// Random weights in every stored format, decoded for the references by code that no backend shares.
// GGUF's unpackers are shared: tests hold them to the `gguf` package.
#pragma once

#include <span>
#include <vector>

#include "diagnostics/contract/approx.h"
#include "diagnostics/contract/inputs.h"

namespace lockstep::contract {

// Scales and biases are bf16 and affine groups have 32 columns, unless the name says otherwise.
enum class Stored : int {
  kBf16,
  kF16,
  kF32,
  kNvfp4,
  kCompressedNvfp4,
  kMxfp8,
  kBlockFp8,
  kBlockFp8F32,
  kAffine2By64F16,
  kAffine3,
  kAffine4,
  kAffine4By64F16,
  kAffine4By128,
  kAffine5By128F32,
  kAffine6,
  kAffine8By64,
  kAffine8F32,
  kFp8,  // with one scale
  kFp8ByRow,
  kMxfp4,
  kMxfp4Faint,   // with scales from 2^-21, the least that every backend must keep
  kMxfp4Uneven,  // held, the second group of each row is too small to count
  // With zero points. They are always held as files.
  kInt4Symmetric,
  kInt4By64,
  kInt3ByRowF32,
  kGptq4By128F16,
  kGptq8By256,
  kGptqV2Of3F16,
  kAwqF16,
  kBlocks = 64,    // plus GGUF's id: see blocks_of. These too are always held
  kTrellis = 128,  // plus its form: see trellis_of. And so are these
};

Stored blocks_of(std::string_view type);
Stored trellis_of(double bits, Codebook codebook = Codebook::kMul1);

// A matrix whose products with unit inputs have a deviation near `gain`. A large one is a recipe. A small one is held
// as a file would be, at an odd address, and its last 32 columns repeat its first: see `add_cancelling_terms`.
class HostMatrix {
 public:
  struct Options {
    float gain = 1;
    bool coarse = false;      // so few bits that sums with small integers are exact in fp32; not block FP8 or affine
    bool recipe = false;      // even if it is small
    RowOrder row_order = {};  // of blocks
  };
  HostMatrix(Dice& dice, Stored stored, int rows, int columns, Options options);
  HostMatrix(Dice& dice, Stored stored, int rows, int columns) : HostMatrix(dice, stored, rows, columns, Options{}) {}

  [[nodiscard]] int outputs() const { return shape_.rows; }
  [[nodiscard]] bool cancels() const {
    return !codes_.empty() && shape_.columns >= 64 && !has_zero_points() && stored_ < Stored::kBlocks;
  }
  [[nodiscard]] MatrixSource source() const;  // valid while this lives

  // The same weights held as a file in the plainest form: bf16 for F16 and F32, and scales that are not compressed.
  [[nodiscard]] HostMatrix plain_twin() const;
  // The copy's first weight has `flipped_bits` inverted.
  void copy_bf16_row(int to, int from, uint8_t flipped_bits);

  [[nodiscard]] std::vector<float> row(int index) const;  // rounded to fp32, without the global scale
  [[nodiscard]] Approx times(int index, std::span<const Approx> in) const;
  [[nodiscard]] Approxes times(std::span<const Approx> in) const;

 private:
  void choose_recipes(Dice& dice, Options options);
  void choose_group_recipes(Dice& dice, float deviation);
  void choose_mxfp4_recipes(Dice& dice, float deviation, bool coarse);
  void hold_bytes(Dice& dice);
  [[nodiscard]] bool has_blocks() const { return shape_.block != BlockType::kPlain; }
  [[nodiscard]] bool is_trellis() const { return stored_ > Stored::kTrellis; }
  void mirror_groups();
  [[nodiscard]] bool has_groups() const { return group_columns() > 0; }  // FP8, block FP8 or affine
  [[nodiscard]] bool has_zero_points() const { return shape_.packing != AffinePacking::kMlx; }
  [[nodiscard]] std::vector<float> row_biases(int index) const;
  [[nodiscard]] int group_columns() const;
  [[nodiscard]] std::vector<float> group_values(const ByteSource& stored, int index) const;
  [[nodiscard]] std::vector<uint8_t> row_scales(int index) const;

  Stored stored_;
  MatrixSource shape_;
  // Each starts with a byte that is not used.
  std::vector<uint8_t> codes_;
  std::vector<uint8_t> scales_;
  std::vector<uint8_t> biases_;
  std::vector<uint32_t> exceptions_;
  std::vector<float> trellis_weights_;
};

MatrixPtr load_parts(Backend& backend, std::span<const HostMatrix> parts, MatrixLayout layout = {});
MatrixPtr load_part(Backend& backend, const HostMatrix& part, MatrixLayout layout = {});

// Puts a large value near the start of the row and its negative near the end. Against a matrix that `cancels`, the low
// bits of the partial sums between them are lost, so that another order of summing shows even in bf16.
void add_cancelling_terms(std::span<Bf16> row);

// down * (silu(gate * x) . (up * x))
Approxes gated_mlp(const HostMatrix& gate, const HostMatrix& up, const HostMatrix& down, std::span<const Approx> in);

}  // namespace lockstep::contract
