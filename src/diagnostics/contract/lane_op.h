// Gates 1 to 5 for an op whose rows depend on their lane's history.
//
// A few seeded texts are each read whole by one lane, and compared with the reference. Every other pass then reads the
// same texts in other chunks, windows and company, and must give the same bits at the same positions. A lane's state
// and pages are opaque, so they are judged by the passes that follow.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "diagnostics/contract/activations.h"

namespace lockstep::contract {

// Where the op's layer is to put its parts. Guards lie before and after them.
inline constexpr LayerBytes kLayerOffset{256, 512, 768};

// What a reference is asked: some outputs of one text.
struct Reading {
  int length = 0;
  std::vector<int> positions;                                // rising
  std::function<Approxes(int position)> input;               // an updated field's input follows the other's
  std::function<std::span<const Bf16>(int position)> found;  // only to settle choices that rounding leaves open
};

struct LaneOp {
  Field in;
  Field out;
  LayerBytes bytes;
  std::function<void(const Batch&, RowsView in, RowsView out)> launch;
  std::function<std::vector<Approxes>(const Reading&)> reference;  // one entry for each of the positions

  // Changes a row's input, which starts as standard normal noise.
  std::function<void(int position, std::span<Bf16>)> shape_input;
  // Another way to the same bits.
  std::function<void(const Batch&, RowsView in, RowsView out)> variant;
  // A control's fault: runs on the host before each launch.
  std::function<void(const Batch&, RowsView in)> tamper;

  int longest_text = 4400;
  int most_lanes = 64;
  int threshold = 0;   // a position at which the op changes its ways
  bool paged = false;  // it rolls back by length, so it can also serve the head's passes
};

void check_lane_op(Trial& trial, const LaneOp& op);

}  // namespace lockstep::contract
