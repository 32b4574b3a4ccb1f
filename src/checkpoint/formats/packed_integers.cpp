#include "checkpoint/formats/packed_integers.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "checkpoint/formats/affine_view.h"
#include "checkpoint/formats/matrices.h"

namespace lockstep {
namespace {

constexpr int kLeastIntegerGroup = 32;

int64_t elements_of_a_row(const Tensor& tensor, const MatrixSource& matrix) {
  return static_cast<int64_t>(tensor.bytes.size_bytes / element_bytes(tensor.type)) / matrix.rows;
}

// A last group that is cut short could pass for groups of another size, were any size allowed.
void take_integer_scales(TensorStore& tensors, const std::string& name, MatrixSource& matrix) {
  const Tensor& tensor = tensors.take(name);
  const int64_t groups = std::max<int64_t>(elements_of_a_row(tensor, matrix), 1);
  const int64_t group = matrix.columns / groups;
  if (group * groups != matrix.columns || group % kLeastIntegerGroup != 0 ||
      (groups > 1 && !std::has_single_bit(static_cast<uint64_t>(group)))) {
    fail("tensor {}: expected {} columns in whole groups of 32, 64, 128 and so on, found the shape {}", name,
         matrix.columns, format_shape(tensor.shape));
  }
  matrix.format = WeightFormat::kAffine;
  matrix.group = static_cast<int>(group);
  take_float_scales(tensors, name,
                    is_transposed(matrix.packing) ? Shape{groups, matrix.rows} : Shape{matrix.rows, groups}, matrix);
}

// Unless they are a list of I32 or I64 that `wanted` gives, it throws an Error that ends with `expected`.
template <typename Wanted>
void expect_integers(TensorStore& tensors, const std::string& name, int count, const Wanted& wanted,
                     std::string_view expected) {
  if (!tensors.has(name)) return;
  const bool is_wide = tensors.take(name).type == ElementType::kI64;
  const Tensor& tensor = tensors.take(name, {count}, is_wide ? ElementType::kI64 : ElementType::kI32);
  if (tensors.is_headers_only()) return;
  std::vector<int32_t> words(tensor.bytes.size_bytes / sizeof(int32_t));
  read_bytes(tensor.bytes, 0, std::as_writable_bytes(std::span(words)));
  for (int index = 0; index < count; ++index) {
    if (words[is_wide ? 2 * index : index] != wanted(index) || (is_wide && words[2 * index + 1] != 0)) {
      fail("tensor {}: expected {}", name, expected);
    }
  }
}

void expect_columns_in_order(TensorStore& tensors, const std::string& name, const MatrixSource& matrix) {
  expect_integers(
      tensors, name, matrix.columns, [&](int column) { return column / matrix.group; },
      "each group's columns side by side; weights in activation order (desc_act, actorder) are not served");
}

}  // namespace

void take_pack_quantized(TensorStore& tensors, MatrixSource& matrix) {
  const std::string name = matrix.name + ".weight";
  matrix.packing = AffinePacking::kCompressedTensors;
  const Tensor& codes = tensors.take(name + "_packed");
  matrix.bits = affine_bits(name + "_packed", codes, codes.shape.empty() ? 1 : codes.shape.back(), matrix.columns);
  matrix.codes =
      tensors.take(name + "_packed", {matrix.rows, stream_words(matrix.columns, matrix.bits)}, ElementType::kI32).bytes;
  take_integer_scales(tensors, name + "_scale", matrix);
  if (tensors.has(name + "_zero_point")) {
    const Shape shape = {stream_words(matrix.rows, matrix.bits), matrix.columns / matrix.group};
    matrix.biases = tensors.take(name + "_zero_point", shape, ElementType::kI32).bytes;
  }
  expect_integers(
      tensors, name + "_shape", 2, [&](int axis) { return axis == 0 ? matrix.rows : matrix.columns; },
      format_shape({matrix.rows, matrix.columns}));
  expect_columns_in_order(tensors, name + "_g_idx", matrix);
}

void take_qweight(TensorStore& tensors, MatrixSource& matrix) {
  const std::string name = matrix.name + ".qweight";
  if (!tensors.qweight_packing()) {
    fail(
        "tensor {}: config.json must say how it is packed, with a quantization_config whose quant_method is gptq, awq "
        "or auto-round",
        name);
  }
  matrix.packing = *tensors.qweight_packing();
  const Tensor& codes = tensors.take(name);
  const bool is_awq = matrix.packing == AffinePacking::kAwq;
  matrix.bits = is_awq ? 4 : affine_bits(name, codes, codes.shape.empty() ? 1 : codes.shape.front(), matrix.columns);
  const int64_t run_words = stream_words(matrix.rows, matrix.bits);
  const Shape shape =
      is_awq ? Shape{matrix.columns, run_words} : Shape{stream_words(matrix.columns, matrix.bits), matrix.rows};
  matrix.codes = tensors.take(name, shape, ElementType::kI32).bytes;
  take_integer_scales(tensors, matrix.name + ".scales", matrix);
  matrix.biases =
      tensors.take(matrix.name + ".qzeros", {matrix.columns / matrix.group, run_words}, ElementType::kI32).bytes;
  expect_columns_in_order(tensors, matrix.name + ".g_idx", matrix);
}

}  // namespace lockstep
