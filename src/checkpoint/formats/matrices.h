// Finds a matrix's format from the tensors that are present. The config's own lists are wrong in places.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/tensors.h"

namespace lockstep {

inline constexpr int kNvfp4Group = 16;
inline constexpr int kMxfp8Group = 32;
inline constexpr int kCompressedSlabRows = 16;

// Throws an Error for a config.json that announces weights which would only be refused by shape, or worse, misread.
void refuse_unserved_formats(const Config& config);

// `module` is the name without `.weight`.
bool has_matrix(const TensorStore& tensors, const std::string& module);
MatrixSource take_matrix(TensorStore& tensors, const std::string& module, int rows, int columns);

// A tensor [experts, parts * rows, columns] cut into its matrices, in order.
std::vector<MatrixSource> take_fused_matrices(TensorStore& tensors, const std::string& name, int experts, int parts,
                                              int rows, int columns);
// A module whose tensors have one more dimension, of `experts`, cut into its matrices. This is MLX's way.
std::vector<MatrixSource> take_stacked_matrices(TensorStore& tensors, const std::string& module, int experts, int rows,
                                                int columns);

// One finite number.
float take_scale(TensorStore& tensors, const std::string& name);

std::string_view format_name(WeightFormat format);
// In memory, with compressed scales expanded, block scales repeated for each row, and wider numbers rounded to bf16.
size_t loaded_bytes(const MatrixSource& matrix);

}  // namespace lockstep
