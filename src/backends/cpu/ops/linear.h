// Matrix products, for every op that has one.
#pragma once

#include <span>

#include "backends/cpu/context.h"
#include "backends/cpu/weights/panel.h"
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
  RowsView in;
  const int32_t* in_rows = nullptr;  // if set, row i of the product reads in.row(in_rows[i])
  Grid<float> sums;                  // where the fp32 sums go; or else
  RowsView rounded;
  bool gated = false;  // the matrix holds gates, then as many ups, and `rounded` takes silu(gate) * up
};

// Room for the inputs of a product of up to this size. An op's products may share it.
InputChunk* take_input_room(Context& work, int rows, int columns);

// The groups follow each other from row 0.
void multiply(ThreadPool& pool, InputChunk* room, const Product& product, std::span<const ExpertRows> groups);
void multiply(ThreadPool& pool, InputChunk* room, const Product& product);
// What `multiply` calls for the parts in EXL3.
void multiply_trellises(ThreadPool& pool, const Product& product, std::span<const ExpertRows> groups);

}  // namespace lockstep
