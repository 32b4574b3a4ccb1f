// Matrix products, for every op that has one.
#pragma once

#include <span>

#include "backends/cpu/workspace.h"
#include "ops/weights.h"

namespace lockstep {

// Rows `first` to `first + count` of a product, which all use one matrix of a bank.
struct ExpertRows {
  int expert = 0;
  int first = 0;
  int count = 0;
};

struct Product {
  const Matrix& matrix;
  Grid<float> in;
  const int32_t* in_rows = nullptr;  // if set, row i of the product reads in[in_rows[i]]
  Grid<float> sums;                  // where the fp32 sums go; or else
  Rows rounded;
};

void multiply(ThreadPool& pool, const Product& product, std::span<const ExpertRows> groups);
void multiply(ThreadPool& pool, const Product& product, int rows);

void widen_rows(ThreadPool& pool, Rows in, Grid<float> out);

// Each row holds gates, then as many ups. Its first half becomes bf16(silu(gate) * up).
void activate_gated(ThreadPool& pool, Grid<float> sums, int rows);

}  // namespace lockstep
