#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/formats/affine_view.h"

namespace lockstep {

// Some rows of affine weights with zero points. Their packings may spread a row over a whole tensor, so neighbouring
// rows are fetched together.
class IntegerRows {
 public:
  IntegerRows(const MatrixSource& source, int first_row, int rows);
  IntegerRows(const IntegerRows&) = delete;
  IntegerRows& operator=(const IntegerRows&) = delete;
  ~IntegerRows() = default;

  // One of them as a panel takes it: a stream of codes; and its scales, then its negated zero points.
  void read(int row, uint32_t* words, uint8_t* scales) const;

 private:
  int skipped_;
  std::vector<uint8_t> codes_;
  std::vector<uint8_t> scales_;
  std::vector<uint8_t> zero_points_;
  AffineView view_;  // of those three
};

}  // namespace lockstep
