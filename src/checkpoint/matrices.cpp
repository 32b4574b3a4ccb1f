#include "checkpoint/matrices.h"

#include <cmath>

#include "base/error.h"
#include "checkpoint/block_fp8.h"

namespace lockstep {
namespace {

WeightFormat plain_format(const std::string& name, const Tensor& tensor) {
  expect_floats(name, tensor);
  if (tensor.type == ElementType::kBf16) return WeightFormat::kBf16;
  return tensor.type == ElementType::kF16 ? WeightFormat::kF16 : WeightFormat::kF32;
}

void expect_whole_groups(const MatrixSource& matrix, const char* what, int count, int group) {
  if (count % group != 0) {
    fail("tensor {}.weight: {} needs a multiple of {} {}, found {}", matrix.name, format_name(matrix.format), group,
         what, count);
  }
}

ByteSource take_scale_exceptions(TensorStore& tensors, const std::string& name, size_t scale_count) {
  constexpr uint32_t kIndexMask = 0xFFFFFF;
  const Tensor& tensor = tensors.take(name);
  if (tensor.type != ElementType::kU32) fail("tensor {}: expected U32, found {}", name, element_name(tensor.type));
  std::vector<uint32_t> words(tensor.bytes.size_bytes / sizeof(uint32_t));
  read_bytes(tensor.bytes, 0, std::as_writable_bytes(std::span(words)));
  for (const uint32_t word : words) {
    if ((word & kIndexMask) >= scale_count) {
      fail("tensor {}: an exception names scale {}, and the matrix has {}", name, word & kIndexMask, scale_count);
    }
  }
  return tensor.bytes;
}

void take_nvfp4_scales(TensorStore& tensors, MatrixSource& matrix) {
  const std::string name = matrix.name + ".weight_scale";
  const int groups = matrix.columns / kNvfp4Group;
  const std::string fixed = name + ".nvfp4_csf_fixed";
  matrix.compressed_scales = tensors.has(fixed);
  if (!matrix.compressed_scales) {
    matrix.scales = tensors.take(name, {matrix.rows, groups}, ElementType::kE4m3).bytes;
    return;
  }
  expect_whole_groups(matrix, "rows for compressed scales", matrix.rows, kCompressedSlabRows);
  expect_whole_groups(matrix, "columns for compressed scales", matrix.columns, 2 * kNvfp4Group);
  const Shape slabs = {matrix.rows / kCompressedSlabRows, int64_t{kCompressedSlabRows} * (1 + groups / 2)};
  matrix.scales = tensors.take(fixed, slabs, ElementType::kU8).bytes;
  const std::string exceptions = name + ".nvfp4_csf_exceptions";
  matrix.scale_exceptions = take_scale_exceptions(tensors, exceptions, static_cast<size_t>(matrix.rows) * groups);
}

void take_nvfp4(TensorStore& tensors, const std::string& codes, MatrixSource& matrix) {
  matrix.format = WeightFormat::kNvfp4;
  expect_whole_groups(matrix, "columns", matrix.columns, kNvfp4Group);
  matrix.codes = tensors.take(codes, {matrix.rows, matrix.columns / 2}, ElementType::kU8).bytes;
  take_nvfp4_scales(tensors, matrix);
}

void take_mxfp8(TensorStore& tensors, MatrixSource& matrix) {
  if (is_block_fp8(tensors, matrix.name)) {
    fail("tensor {}.weight: block FP8 is served only in the MTP head; the trunk takes BF16, NVFP4 and MXFP8",
         matrix.name);
  }
  matrix.format = WeightFormat::kMxfp8;
  expect_whole_groups(matrix, "columns", matrix.columns, kMxfp8Group);
  matrix.codes = tensors.take(matrix.name + ".weight", {matrix.rows, matrix.columns}).bytes;
  const std::string scales = matrix.name + ".weight_scale";
  const ElementType type = tensors.take(scales).type == ElementType::kE8m0 ? ElementType::kE8m0 : ElementType::kU8;
  matrix.scales = tensors.take(scales, {matrix.rows, matrix.columns / kMxfp8Group}, type).bytes;
}

}  // namespace

bool has_matrix(const TensorStore& tensors, const std::string& module) {
  return tensors.has(module + ".weight") || tensors.has(module + ".weight_packed");
}

MatrixSource take_matrix(TensorStore& tensors, const std::string& module, int rows, int columns) {
  MatrixSource matrix{.name = module, .rows = rows, .columns = columns};
  const std::string name = module + ".weight";
  if (!tensors.has(name) && tensors.has(name + "_packed")) {  // compressed-tensors, whose global scale divides
    take_nvfp4(tensors, name + "_packed", matrix);
    matrix.global_scale = 1 / take_scale(tensors, name + "_global_scale");
    if (!std::isfinite(matrix.global_scale)) fail("tensor {}_global_scale: expected a divisor, found 0", name);
    return matrix;
  }
  const Tensor& weight = tensors.take(name);
  if (weight.type == ElementType::kU8) {
    take_nvfp4(tensors, name, matrix);
    matrix.global_scale = take_scale(tensors, name + "_scale_2");
  } else if (weight.type == ElementType::kE4m3) {
    take_mxfp8(tensors, matrix);
  } else {
    matrix.format = plain_format(name, weight);
    matrix.codes = tensors.take(name, {rows, columns}).bytes;
  }
  return matrix;
}

std::vector<MatrixSource> take_fused_matrices(TensorStore& tensors, const std::string& name, int experts, int parts,
                                              int rows, int columns) {
  const WeightFormat format = plain_format(name, tensors.take(name));
  const ByteSource whole = tensors.take(name, {experts, int64_t{parts} * rows, columns}).bytes;
  const std::byte* data = tensors.on_host({&whole, 1}).front();
  const size_t each_bytes = whole.size_bytes / experts / parts;
  std::vector<MatrixSource> matrices;
  for (size_t start = 0; start < whole.size_bytes; start += each_bytes) {
    matrices.push_back({name, format, rows, columns, {data + start, std::nullopt, each_bytes}});
  }
  return matrices;
}

float take_scale(TensorStore& tensors, const std::string& name) {
  const float scale = tensors.take_floats(name, {}).front();
  if (!std::isfinite(scale)) fail("tensor {}: expected a finite number, found {}", name, scale);
  return scale;
}

std::string_view format_name(WeightFormat format) {
  switch (format) {
    case WeightFormat::kBf16:
      return "BF16";
    case WeightFormat::kF16:
      return "F16";
    case WeightFormat::kF32:
      return "F32";
    case WeightFormat::kNvfp4:
      return "NVFP4";
    case WeightFormat::kMxfp8:
      return "MXFP8";
    case WeightFormat::kBlockFp8:
      return "block FP8";
    case WeightFormat::kAffine:
      return "affine";
  }
  return "unknown";
}

size_t loaded_bytes(const MatrixSource& matrix) {
  const size_t values = static_cast<size_t>(matrix.rows) * matrix.columns;
  if (matrix.format == WeightFormat::kNvfp4) return values / 2 + values / kNvfp4Group;
  if (matrix.format == WeightFormat::kMxfp8) return values + values / kMxfp8Group;
  if (matrix.format == WeightFormat::kAffine) return matrix.codes.size_bytes + 2 * matrix.scales.size_bytes;
  if (matrix.format == WeightFormat::kBlockFp8) {
    return values + sizeof(float) * matrix.rows * ceil_div(matrix.columns, kFp8Block);
  }
  return values * sizeof(Bf16);
}

}  // namespace lockstep
