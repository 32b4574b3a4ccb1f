// Finds a matrix's format from the tensors that are present. The config's own lists are wrong in places.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/formats/quantization_config.h"
#include "checkpoint/tensors.h"

namespace lockstep {

inline constexpr int kNvfp4Group = 16;
inline constexpr int kMxfp8Group = 32;  // and MXFP4's
inline constexpr int kCompressedSlabRows = 16;

// `module` is the name without `.weight`.
bool has_matrix(const TensorStore& tensors, const std::string& module);
MatrixSource take_matrix(TensorStore& tensors, const std::string& module, int rows, int columns);

// The values of a small matrix that is only looked up. MLX's converter may have quantized it.
std::vector<float> take_table(TensorStore& tensors, const std::string& module, int rows, int columns);

// A tensor [experts, parts * rows, columns] cut into its matrices, in order.
std::vector<MatrixSource> take_fused_matrices(TensorStore& tensors, const std::string& name, int experts, int parts,
                                              int rows, int columns);
// A module whose tensors have one more dimension, of `experts`, cut into its matrices. This is MLX's way.
std::vector<MatrixSource> take_stacked_matrices(TensorStore& tensors, const std::string& module, int experts, int rows,
                                                int columns);

// Sets the matrix's scales and their type, which is BF16, F16 or F32.
void take_float_scales(TensorStore& tensors, const std::string& name, const Shape& shape, MatrixSource& matrix);
// The width of codes of which a row's `columns` take `words`. Throws an Error that names the tensor if it is not
// served.
int affine_bits(const std::string& name, const Tensor& codes, int64_t words, int columns);
// One finite number.
float take_scale(TensorStore& tensors, const std::string& name);

std::string_view format_name(WeightFormat format);
std::string_view format_name(const MatrixSource& matrix);  // of blocks, their type
// In memory, with compressed scales expanded, the scales of larger groups repeated, and wider numbers rounded to bf16.
size_t loaded_bytes(const MatrixSource& matrix);

}  // namespace lockstep
