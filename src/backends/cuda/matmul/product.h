// Matrix products. Two kernels make the same sums (see packed.h): a narrow one for up to eight tokens a block, which
// memory limits, and a wide one, which the tensor cores limit.
#pragma once

#include <span>

#include "backends/cuda/context.h"
#include "backends/cuda/weights/packed.h"

namespace lockstep::cuda {

// What becomes of the sums.
struct Output {
  enum class Kind : int32_t {
    kBf16,
    kGated,    // silu(gate) * up, in bf16
    kFloat,    //
    kPartial,  // fp32, before the row's scale, for another kernel to add
    kMix,      // the stream mix of a hyper-connection
  };
  Kind kind = Kind::kBf16;
  void* data = nullptr;
  int stride = 0;  // elements between tokens
  int columns = 0;

  static Output of(RowsView rows, Kind kind = Kind::kBf16) { return {kind, rows.data, rows.stride, rows.width}; }
  // The share of one band of a stacked matrix.
  [[nodiscard]] Output of_band(const Band& band) const {
    const size_t element_bytes = kind == Kind::kFloat ? sizeof(float) : sizeof(Bf16);
    return {kind, static_cast<std::byte*>(data) + band.first_row * element_bytes, stride, band.rows};
  }
};

struct Product {
  Packed weights;
  RowsView in;
  Output out;

  // Each row of the input makes `copies` of the output.
  [[nodiscard]] Region written(int copies = 1) const {
    const size_t count = static_cast<size_t>(in.count) * copies * out.stride;
    const bool floats = out.kind == Output::Kind::kFloat || out.kind == Output::Kind::kPartial;
    return floats ? Region(static_cast<float*>(out.data), count) : Region(static_cast<Bf16*>(out.data), count);
  }
};

// Tokens that chose one expert. A pair is row * chosen + rank.
struct Group {
  int32_t expert;
  int32_t first;  // in Groups::pairs
  int32_t count;
};

// With these, a product over a bank reads row pair / pairs_per_row of its input and writes row `pair` of its output.
struct Groups {
  const Group* list = nullptr;  // `most` long; those not in use have a count of 0
  const int32_t* pairs = nullptr;
  int most = 0;
  int tokens = 0;  // the most in a group
  int pairs_per_row = 1;
};

// Sums that wait to be added: [banks][slices][tokens][stride].
struct Partials {
  const float* data = nullptr;
  int slices = 1;
  int tokens = 0;
  int stride = 0;
};

// Products that do not depend on each other, in as few launches as can be.
void multiply(Context& context, std::span<const Product> products);
// A product for each band.
std::vector<Product> band_products(const Matrix& matrix, RowsView in, const Output& out);

// Room for what lies between the two products of an MLP.
RowsView scratch_hidden(Context& context, const Mlp& mlp, int rows);

// False, with nothing launched, if the product does not suit that kernel.
bool multiply_split(Context& context, const Product& product);
void multiply_wide(Context& context, const Product& product);
// The tokens that a group should hold for the wide kernel when experts have `mean_tokens` each.
int wide_group_tokens(double mean_tokens);
void multiply_wide(Context& context, const Product& product, const Groups& groups);
// Bank b takes the b-th run of the input's columns.
Partials multiply_wide_by_bank(Context& context, const Packed& weights, RowsView in);
void multiply_wide_and_mix(Context& context, const Product& product, RowsView normed, int streams);

}  // namespace lockstep::cuda
