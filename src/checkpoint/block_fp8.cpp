#include "checkpoint/block_fp8.h"

#include <algorithm>
#include <array>

namespace lockstep {

bool is_block_fp8(const TensorStore& tensors, const std::string& module) {
  return tensors.has(module + ".weight_scale_inv");
}

void take_block_fp8(TensorStore& tensors, const std::string& module, int rows, int columns, std::span<Bf16> out) {
  constexpr int kBlock = 128;
  const Tensor& weight = tensors.take(module + ".weight", {rows, columns}, ElementType::kE4m3);
  const std::vector<float> scales =
      tensors.take_floats(module + ".weight_scale_inv", {ceil_div(rows, kBlock), ceil_div(columns, kBlock)});
  if (out.empty()) return;
  const std::byte* codes = tensors.on_host({&weight.bytes, 1}).front();
  auto scale = scales.begin();
  for (int top = 0; top < rows; top += kBlock) {
    for (int left = 0; left < columns; left += kBlock, ++scale) {
      std::array<Bf16, UINT8_MAX + 1> values{};
      for (size_t code = 0; code < values.size(); ++code)
        values[code] = to_bf16(e4m3_to_float(static_cast<uint8_t>(code)) * *scale);
      for (int row = top; row < std::min(top + kBlock, rows); ++row) {
        const size_t first = static_cast<size_t>(row) * columns + left;
        for (size_t i = first; i < first + std::min(kBlock, columns - left); ++i)
          out[i] = values[std::to_integer<size_t>(codes[i])];
      }
    }
  }
}

}  // namespace lockstep
