#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/tensors.h"

namespace lockstep {

// An embedding too large for a device, read row by row on the host from where its shards are mapped. It may be
// BF16, F16, F32, FP8 with one scale, MXFP8, NVFP4, affine, GGUF's blocks, or EXL3's rings.
class HostTable {
 public:
  struct RowPlace {
    const std::byte* codes = nullptr;
    const std::byte* scales = nullptr;
    const std::byte* biases = nullptr;
    const float* head_bias = nullptr;
  };

  // Takes module.shard_0, module.shard_1 and so on; or module.0, module.1 and so on; or else `module` itself.
  // `head_starts` are the first rows of its heads, each of which has a bias in EXL3.
  HostTable(TensorStore& tensors, const std::string& module, int width, std::span<const int64_t> head_starts = {});
  // Makes the rows readable. Call it once, before `locate`.
  void open(TensorStore& tensors);

  [[nodiscard]] int64_t rows() const { return shard_starts_.back(); }
  [[nodiscard]] int width() const { return width_; }
  [[nodiscard]] size_t size_bytes() const {
    return static_cast<size_t>(rows()) * (code_bytes_ + scale_bytes_ + bias_bytes_);
  }
  [[nodiscard]] bool is_in_files() const { return sources_.front().mapped != nullptr; }
  // Where its parts lie, once it is open.
  [[nodiscard]] std::vector<std::span<const std::byte>> ranges() const;

  // Also starts the row on its way into the processor's cache.
  [[nodiscard]] RowPlace locate(int64_t row) const;
  // Starts it on its way from the disk, at the price of a system call.
  void read_ahead(RowPlace row) const;
  void decode(RowPlace row, Bf16* out) const;

 private:
  void take_shard(TensorStore& tensors, const std::string& module);
  void take_affine_shard(TensorStore& tensors, const std::string& module, int64_t rows);
  void decode_affine(RowPlace row, Bf16* out) const;
  void decode_block_row(RowPlace row, Bf16* out) const;
  void take_rings(TensorStore& tensors, const std::string& module);
  void decode_ring(RowPlace row, Bf16* out) const;
  void tabulate_values(TensorStore& tensors, const std::string& module);

  int width_;
  ElementType type_ = ElementType::kBf16;  // of the codes: U8 is NVFP4, U32 affine, and I16 EXL3
  BlockType block_ = BlockType::kPlain;
  float block_scale_ = 1;
  size_t code_bytes_ = 0;  // of a row
  size_t scale_bytes_ = 0;
  size_t bias_bytes_ = 0;
  ScaleType scale_type_ = ScaleType::kBf16;  // affine
  std::vector<int64_t> shard_starts_ = {0};
  std::vector<ByteSource> sources_;  // each shard's codes, scales and biases
  std::vector<const std::byte*> places_;
  // FP8: [code]; MXFP8: [scale][code]; NVFP4: [scale][byte of codes][2]. With the global scale
  std::vector<Bf16> values_;
  std::vector<int64_t> head_starts_;
  std::vector<float> head_biases_;
};

}  // namespace lockstep
