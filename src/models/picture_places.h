#pragma once

#include <span>

#include "media/picture.h"
#include "ops/batch.h"

namespace lockstep {

// Where the rotation sees the rows of a sequence. A picture's rows share a time, and spread over its rows and columns.
// The text after it goes on from the longer of those.
class PicturePlaces {
 public:
  explicit PicturePlaces(std::span<const PlacedPicture> pictures) : ahead_(pictures) {}

  // The positions that are asked for must not fall.
  Shift shift_at(int position) {
    for (; !ahead_.empty() && ahead_.front().end() <= position; ahead_ = ahead_.subspan(1)) {
      const Picture& passed = *ahead_.front().picture;
      lag_ += passed.rows() - std::max(passed.size.height, passed.size.width) / kRowSide;
    }
    if (ahead_.empty() || position < ahead_.front().first) return {lag_};
    const int index = position - ahead_.front().first;
    const int columns = ahead_.front().picture->size.width / kRowSide;
    return {lag_ + index, static_cast<int16_t>(index / columns), static_cast<int16_t>(index % columns)};
  }

 private:
  std::span<const PlacedPicture> ahead_;
  int lag_ = 0;
};

}  // namespace lockstep
