// Affine weights with zero points, unpacked for the references by code that no backend shares.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "checkpoint/source.h"

namespace lockstep::contract {

// How many bytes the codes and the zero points of such a matrix take.
size_t packed_code_bytes(const MatrixSource& shape);
size_t zero_point_bytes(const MatrixSource& shape);

// Each takes a whole tensor, and gives what belongs to one row: a code for each column, or a zero point for each group.
std::vector<float> unpack_codes(const MatrixSource& shape, std::span<const uint8_t> codes, int row);
std::vector<float> unpack_zero_points(const MatrixSource& shape, std::span<const uint8_t> zero_points, int row);

}  // namespace lockstep::contract
