#include "checkpoint/formats/matrices.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "checkpoint/blocks/blocks.h"
#include "checkpoint/formats/affine_view.h"
#include "checkpoint/formats/exl3.h"
#include "checkpoint/formats/packed_integers.h"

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
    if (tensors.has(name + ".csf32_codes"))
      fail("tensor {}.csf32_codes: the scale encoding csf_32x2_v1 is not served", name);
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

bool holds_exponents(const Tensor& scales) {
  return scales.type == ElementType::kU8 || scales.type == ElementType::kE8m0;
}

// MXFP4 or MXFP8.
void take_microscaled(TensorStore& tensors, WeightFormat format, const std::string& codes, MatrixSource& matrix) {
  matrix.format = format;
  expect_whole_groups(matrix, "columns", matrix.columns, kMxfp8Group);
  matrix.codes = tensors.take(codes, {matrix.rows, matrix.columns / (format == WeightFormat::kMxfp4 ? 2 : 1)}).bytes;
  const std::string scales = matrix.name + ".weight_scale";
  const ElementType type = tensors.take(scales).type == ElementType::kE8m0 ? ElementType::kE8m0 : ElementType::kU8;
  matrix.scales = tensors.take(scales, {matrix.rows, matrix.columns / kMxfp8Group}, type).bytes;
}

// NVFP4 has a global scale, which in compressed-tensors divides. MXFP4 has none.
void take_fp4(TensorStore& tensors, const std::string& codes, MatrixSource& matrix) {
  const std::string name = matrix.name + ".weight";
  const bool divides = codes != name;
  const std::string global_scale = name + (divides ? "_global_scale" : "_scale_2");
  const Tensor* scales = tensors.find(name + "_scale");
  if (scales != nullptr && holds_exponents(*scales) && !tensors.has(global_scale)) {
    return take_microscaled(tensors, WeightFormat::kMxfp4, codes, matrix);
  }
  take_nvfp4(tensors, codes, matrix);
  const float scale = take_scale(tensors, global_scale);
  matrix.global_scale = divides ? 1 / scale : scale;
  if (!std::isfinite(matrix.global_scale) && !tensors.is_headers_only()) {
    fail("tensor {}: expected a divisor, found 0", global_scale);
  }
}

// `shape`, after `experts` unless that is 0.
Shape stacked_shape(int experts, Shape shape) {
  if (experts > 0) shape.insert(shape.begin(), experts);
  return shape;
}

void take_block_fp8(TensorStore& tensors, const std::string& codes, const std::string& scales, int experts,
                    MatrixSource& matrix) {
  const Shape blocks = stacked_shape(experts, {ceil_div(matrix.rows, kFp8Block), ceil_div(matrix.columns, kFp8Block)});
  matrix.format = WeightFormat::kBlockFp8;
  matrix.codes = tensors.take(codes, stacked_shape(experts, {matrix.rows, matrix.columns})).bytes;
  if (const Shape& found = tensors.take(scales).shape; !same_shape(found, blocks)) {
    fail("tensor {}: expected {}a scale for each {} x {} weights: the shape {}, found {}", scales,
         experts > 0 ? "" : "one scale, one for each row, or ", kFp8Block, kFp8Block, format_shape(blocks),
         format_shape(found));
  }
  take_float_scales(tensors, scales, blocks, matrix);
}

// Whatever a scale is called, it multiplies. MXFP8's scales are bytes.
void take_fp8(TensorStore& tensors, MatrixSource& matrix) {
  const std::string name = matrix.name + ".weight";
  const std::string scales = name + (tensors.has(name + "_scale_inv") ? "_scale_inv" : "_scale");
  const Tensor& tensor = tensors.take(scales);
  if (!scales.ends_with("_inv") && element_bytes(tensor.type) == 1) {
    return take_microscaled(tensors, WeightFormat::kMxfp8, name, matrix);
  }
  const bool by_row = tensor.shape == Shape{matrix.rows} || tensor.shape == Shape{matrix.rows, 1};
  const bool is_single = same_shape(tensor.shape, {});
  const bool is_one_block = matrix.rows <= kFp8Block && matrix.columns <= kFp8Block;
  if (is_single ? is_one_block : !by_row) return take_block_fp8(tensors, name, scales, 0, matrix);
  matrix.format = WeightFormat::kFp8;
  matrix.codes = tensors.take(name, {matrix.rows, matrix.columns}).bytes;
  if (is_single) {
    matrix.global_scale = take_scale(tensors, scales);
  } else {
    take_float_scales(tensors, scales, tensor.shape, matrix);
  }
}

// The bits and the group follow from the shapes, so the config's overrides by module are not needed.
void take_affine(TensorStore& tensors, int experts, MatrixSource& matrix) {
  const std::string codes = matrix.name + ".weight";
  const std::string scales = matrix.name + ".scales";
  const auto row_length = [&](const std::string& name) {
    const Shape& shape = tensors.take(name).shape;
    return shape.empty() ? 1 : std::clamp<int64_t>(shape.back(), 1, INT32_MAX);
  };
  if (tensors.take(scales).type == ElementType::kU8) {
    fail("tensor {}: of MLX's modes only affine is served, not mxfp4, mxfp8 or nvfp4", scales);
  }
  const int64_t words = row_length(codes);
  matrix.bits = affine_bits(codes, tensors.take(codes), words, matrix.columns);
  const int64_t groups = row_length(scales);
  const int64_t group = matrix.columns / groups;
  if (group * groups != matrix.columns || (group != 32 && group != 64 && group != 128)) {
    fail("tensor {}: expected a scale for each 32, 64 or 128 of {} columns, found the shape {}", scales, matrix.columns,
         format_shape(tensors.take(scales).shape));
  }
  matrix.format = WeightFormat::kAffine;
  matrix.group = static_cast<int>(group);
  matrix.codes = tensors.take(codes, stacked_shape(experts, {matrix.rows, words})).bytes;
  const Shape shape = stacked_shape(experts, {matrix.rows, groups});
  take_float_scales(tensors, scales, shape, matrix);
  matrix.biases = tensors.take(matrix.name + ".biases", shape, tensors.take(scales).type).bytes;
}

void take_blocks(TensorStore& tensors, MatrixSource& matrix) {
  const std::string name = matrix.name + ".weight";
  const Tensor& tensor = tensors.take(name, {matrix.rows, matrix.columns});
  matrix.block = tensor.block;
  matrix.format = tensor.block == kNvfp4Blocks   ? WeightFormat::kNvfp4
                  : tensor.block == kMxfp4Blocks ? WeightFormat::kMxfp4
                                                 : WeightFormat::kBlocks;
  expect_whole_groups(matrix, "columns", matrix.columns, facts_of(tensor.block).columns);
  matrix.codes = tensor.bytes;
  if (tensors.has(name + "_scale_2")) matrix.global_scale = take_scale(tensors, name + "_scale_2");
}

// `whole` has the bytes of `count` matrices of its shape.
std::vector<MatrixSource> cut_matrices(TensorStore& tensors, const MatrixSource& whole, int count) {
  std::vector<MatrixSource> matrices(count, whole);
  for (const auto field : {&MatrixSource::codes, &MatrixSource::scales, &MatrixSource::biases}) {
    const std::byte* data = tensors.on_host({&(whole.*field), 1}).front();
    const size_t each_bytes = (whole.*field).size_bytes / count;
    for (int index = 0; index < count; ++index) matrices[index].*field = {data + index * each_bytes, {}, each_bytes};
  }
  return matrices;
}

}  // namespace

bool has_matrix(const TensorStore& tensors, const std::string& module) {
  return tensors.has(module + ".weight") || tensors.has(module + ".weight_packed") ||
         tensors.has(module + ".qweight") || tensors.has(module + ".trellis");
}

MatrixSource take_matrix(TensorStore& tensors, const std::string& module, int rows, int columns) {
  MatrixSource matrix{.name = module, .rows = rows, .columns = columns};
  const std::string name = module + ".weight";
  if (!tensors.has(name) && tensors.has(module + ".qweight")) {
    take_qweight(tensors, matrix);
    return matrix;
  }
  if (!tensors.has(name) && tensors.has(module + ".trellis")) {
    take_trellis(tensors, matrix);
    return matrix;
  }
  const bool is_packed = !tensors.has(name) && tensors.has(name + "_packed");  // by compressed-tensors
  const std::string codes = is_packed ? name + "_packed" : name;
  const Tensor& weight = tensors.take(codes);
  matrix.row_order = weight.row_order;
  if (weight.type == ElementType::kBlocks) {
    take_blocks(tensors, matrix);
  } else if (weight.type == ElementType::kU8) {
    take_fp4(tensors, codes, matrix);
  } else if (is_packed) {
    take_pack_quantized(tensors, matrix);
  } else if (weight.type == ElementType::kE4m3) {
    take_fp8(tensors, matrix);
  } else if (weight.type == ElementType::kU32) {
    take_affine(tensors, 0, matrix);
  } else {
    matrix.format = plain_format(name, weight);
    matrix.codes = tensors.take(name, {rows, columns}).bytes;
  }
  return matrix;
}

std::vector<float> take_table(TensorStore& tensors, const std::string& module, int rows, int columns) {
  const MatrixSource source = take_matrix(tensors, module, rows, columns);
  if (source.format != WeightFormat::kAffine || source.packing != AffinePacking::kMlx)
    return tensors.take_floats(module + ".weight", {rows, columns});
  const std::vector<const std::byte*> stored = tensors.on_host(std::array{source.codes, source.scales, source.biases});
  std::vector<float> values(static_cast<size_t>(rows) * columns);
  for (size_t at = 0; at < values.size(); ++at) {
    const auto of_group = [&](const std::byte* part) { return scale_at(part, source.scale_type, at / source.group); };
    values[at] =
        of_group(stored[1]) * static_cast<float>(affine_code(stored[0], source.bits, at)) + of_group(stored[2]);
  }
  return values;
}

std::vector<MatrixSource> take_fused_matrices(TensorStore& tensors, const std::string& name, int experts, int parts,
                                              int rows, int columns) {
  MatrixSource whole{.name = name, .rows = parts * rows, .columns = columns};
  if (tensors.take(name).type == ElementType::kE4m3) {
    if (parts > 1 && rows % kFp8Block != 0) {
      fail("tensor {}: fused block FP8 needs a multiple of {} rows in each part, found {}", name, kFp8Block, rows);
    }
    take_block_fp8(tensors, name, name + "_scale_inv", experts, whole);
  } else {
    whole.format = plain_format(name, tensors.take(name));
    whole.codes = tensors.take(name, {experts, whole.rows, columns}).bytes;
  }
  whole.rows = rows;
  return cut_matrices(tensors, whole, experts * parts);
}

std::vector<MatrixSource> take_stacked_matrices(TensorStore& tensors, const std::string& module, int experts, int rows,
                                                int columns) {
  const std::string name = module + ".weight";
  if (tensors.take(name).type != ElementType::kU32)
    return take_fused_matrices(tensors, name, experts, 1, rows, columns);
  MatrixSource whole{.name = module, .rows = rows, .columns = columns};
  take_affine(tensors, experts, whole);
  return cut_matrices(tensors, whole, experts);
}

void take_float_scales(TensorStore& tensors, const std::string& name, const Shape& shape, MatrixSource& matrix) {
  const Tensor& tensor = tensors.take(name, shape);
  expect_floats(name, tensor);
  matrix.scales = tensor.bytes;
  matrix.scale_type = tensor.type == ElementType::kF16 ? ScaleType::kF16 : ScaleType::kBf16;
  if (tensor.type == ElementType::kF32) matrix.scale_type = ScaleType::kF32;
}

int affine_bits(const std::string& name, const Tensor& codes, int64_t words, int columns) {
  const int64_t row_bits = 32 * std::min<int64_t>(words, INT32_MAX);
  const int64_t bits = row_bits / columns;
  if (bits * columns != row_bits || bits < 2 || bits == 7 || bits > 8) {
    fail("tensor {}: expected {} codes of 2, 3, 4, 5, 6 or 8 bits a row, found the shape {}", name, columns,
         format_shape(codes.shape));
  }
  return static_cast<int>(bits);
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
    case WeightFormat::kFp8:
      return "FP8";
    case WeightFormat::kMxfp4:
      return "MXFP4";
    case WeightFormat::kBlocks:
      return "GGUF blocks";
    case WeightFormat::kTrellis:
      return "EXL3";
  }
  return "unknown";
}

std::string_view format_name(const MatrixSource& matrix) {
  return matrix.block == BlockType::kPlain ? format_name(matrix.format) : facts_of(matrix.block).name;
}

size_t loaded_bytes(const MatrixSource& matrix) {
  const size_t values = static_cast<size_t>(matrix.rows) * matrix.columns;
  if (matrix.format == WeightFormat::kNvfp4 || matrix.format == WeightFormat::kMxfp4)
    return values / 2 + values / kNvfp4Group;
  if (matrix.format == WeightFormat::kMxfp8 || matrix.format == WeightFormat::kFp8)
    return values + values / kMxfp8Group;
  if (matrix.format == WeightFormat::kTrellis)
    return (matrix.codes.size_bytes + matrix.biases.size_bytes) * matrix.rows / matrix.stored_rows() +
           matrix.scales.size_bytes;
  if (matrix.format == WeightFormat::kBlocks) {
    const BlockForm& form = facts_of(matrix.block).form;
    return values * (form.code_bytes() + 2 * form.record_halves()) / kStripColumns;
  }
  if (matrix.format == WeightFormat::kAffine) {
    return values * matrix.bits / 8 + values / loaded_group(matrix.group) * 2 * scale_type_bytes(matrix.scale_type);
  }
  if (matrix.format == WeightFormat::kBlockFp8) {
    return values +
           static_cast<size_t>(matrix.rows) * ceil_div(matrix.columns, kFp8Block) * scale_type_bytes(matrix.scale_type);
  }
  return values * sizeof(Bf16);
}

}  // namespace lockstep
