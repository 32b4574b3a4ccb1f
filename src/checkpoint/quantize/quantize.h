// Writes a checkpoint again with narrower weights, in ModelOpt's layout or in MLX's.
#pragma once

#include <atomic>
#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/quantize/writer.h"

namespace lockstep {

enum class QuantizedFormat { kNvfp4, kMxfp8, kAffine4, kAffine8 };

struct QuantizeOptions {
  QuantizedFormat format = QuantizedFormat::kNvfp4;
  int affine_group = 32;
  bool embeddings = false;  // the embedding and lm_head too; MLX's layout always has them so
  size_t shard_bytes = kShardBytes;

  [[nodiscard]] bool is_affine() const {
    return format == QuantizedFormat::kAffine4 || format == QuantizedFormat::kAffine8;
  }
  [[nodiscard]] int affine_bits() const { return format == QuantizedFormat::kAffine4 ? 4 : 8; }
  [[nodiscard]] int group() const;  // the columns that share a scale
};

struct QuantizeReport {
  size_t source_bytes = 0;
  size_t written_bytes = 0;
  size_t quantized_weights = 0;
  size_t quantized_bytes = 0;        // with their scales
  std::vector<std::string> misfits;  // matrices left as they are, since their width is not whole groups
  bool dropped_vision = false;
};

// `source` is a model that has passed its survey. Throws an Error, and leaves nothing, if it is quantized already, if a
// matrix holds a number that is not finite, or once `stop` is set.
QuantizeReport quantize_checkpoint(const std::filesystem::path& source, const std::filesystem::path& out,
                                   const QuantizeOptions& options, const std::atomic<bool>& stop);

}  // namespace lockstep
