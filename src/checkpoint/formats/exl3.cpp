#include "checkpoint/formats/exl3.h"

#include <cstring>

#include "base/error.h"

namespace lockstep {
namespace {

std::optional<std::string> name_outside_exl3(std::string_view name) {
  for (const auto& [own, usual] : {std::pair<std::string_view, const char*>{"layer_multipliers", "layer_multipliers"},
                                   {"head_vocab_sizes", "ngram_heads_vocab_sizes"},
                                   {"head_offsets", "ngram_heads_offsets"}}) {
    if (const std::string ending = fmt::format("ngram_embedding.{}", own); name.ends_with(ending))
      return std::string(name.substr(0, name.size() - ending.size())) + usual;
  }
  return std::nullopt;
}

void unpack_signs(TensorStore& tensors, const std::string& name) {
  constexpr size_t kMostBytes = size_t{1} << 21;
  const ByteSource bits = tensors.take(name).bytes;
  if (bits.size_bytes > kMostBytes) fail("tensor {}: it has more signs than any matrix has rows", name);
  std::vector<uint16_t> scales(8 * bits.size_bytes);
  for (size_t at = 0; at < scales.size(); ++at) scales[at] = to_f16(affine_code(bits.mapped, 1, at) != 0 ? -1 : 1);
  tensors.add_copy(name + "h", ElementType::kF16, {std::ssize(scales)}, std::as_bytes(std::span(scales)));
}

// The presence of its multiplier names it.
Codebook take_codebook(TensorStore& tensors, const std::string& module) {
  for (const auto& [suffix, codebook] : {std::pair{".mul1", Codebook::kMul1}, {".mcg", Codebook::kMcg}}) {
    if (!tensors.has(module + suffix)) continue;
    const Tensor& tensor = tensors.take(module + suffix, {});
    const uint32_t usual = kCodebookMultipliers[static_cast<int>(codebook)];
    uint32_t found = 0;
    if (tensor.bytes.size_bytes == sizeof found)
      read_bytes(tensor.bytes, 0, std::as_writable_bytes(std::span(&found, 1)));
    if (found != usual && !tensors.is_headers_only())
      fail("tensor {}{}: expected the multiplier {:#x} in 32 bits, found {:#x}", module, suffix, usual, found);
    return codebook;
  }
  return Codebook::k3inst;
}

}  // namespace

void undo_exl3_layout(TensorStore& tensors) {
  tensors.rename(name_outside_exl3);
  for (const std::string& name : tensors.names()) {
    if ((name.ends_with(".su") || name.ends_with(".sv")) && !tensors.has(name + "h")) unpack_signs(tensors, name);
  }
}

void take_trellis(TensorStore& tensors, MatrixSource& matrix) {
  const std::string name = matrix.name + ".trellis";
  const int rows = round_up(matrix.rows, kTurnedValues);
  const int columns = round_up(matrix.columns, kTurnedValues);
  const Shape& shape = tensors.take(name).shape;
  const int64_t halves = shape.empty() ? 0 : shape.back();
  matrix.format = WeightFormat::kTrellis;
  matrix.trellis = {static_cast<uint8_t>(halves / 8), take_codebook(tensors, matrix.name)};
  const bool is_half_width = halves == 24 || halves == 40 || halves == 56;
  if (halves < 16 || halves > 128 ||
      (halves % 16 != 0 && !(is_half_width && matrix.trellis.codebook == Codebook::kMul1))) {
    fail("tensor {}: expected 1 to 8 bits a weight, or with mul1 1.5, 2.5 or 3.5, found the shape {}", name,
         format_shape(shape));
  }
  matrix.codes = tensors.take(name, {columns / 16, rows / 16, halves}, ElementType::kI16).bytes;
  matrix.scales = tensors.take(matrix.name + ".suh", {columns}, ElementType::kF16).bytes;
  matrix.biases = tensors.take(matrix.name + ".svh", {rows}, ElementType::kF16).bytes;
}

}  // namespace lockstep
