// Gates 1 to 5 for an op whose rows have no history.
//
// A few distinct rows are run alone and compared with the reference. Every larger pass is made of those rows in a
// random order, so each of its outputs is compared bit for bit with one that gate 1 has judged.
#pragma once

#include <functional>
#include <vector>

#include "diagnostics/contract/activations.h"

namespace lockstep::contract {

struct RowPass {
  std::vector<RowsView> views;  // one a field
  Batch batch;                  // one segment, and no lane memory
};

struct RowInputs {
  RowInfo row;
  std::vector<Approxes> fields;  // exact; empty for an output
};

struct RowOp {
  std::vector<Field> fields;
  std::function<void(const RowPass&)> launch;
  // One entry a field, of which those of inputs are ignored. Threads call it at once.
  std::function<std::vector<Approxes>(const RowInputs&)> reference;

  // Changes a distinct row's input, which starts as standard normal noise.
  std::function<void(int distinct_row, int field, std::span<Bf16>)> shape_input;
  // Another way to the same bits.
  std::function<void(const RowPass&)> variant;
  // A control's fault: runs on the host after each launch.
  std::function<void(const RowPass&)> tamper;

  int distinct_rows = 24;
  int referenced_rows = 24;  // of those; fewer where the reference is slow
  int most_rows = 4218;
  int vocabulary = 1;        // the batch's tokens are below this
  bool takes_batch = false;  // so passes may hold dead rows
  bool adapts = false;       // a row's adapter is its token less one
};

void check_row_op(Trial& trial, const RowOp& op);

// Enough rows for any control to show.
inline constexpr int kControlRows = 17;

}  // namespace lockstep::contract
