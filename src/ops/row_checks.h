// What ops check of their views. Both throw an Error, or return the view's rows.
#pragma once

#include <string_view>

#include "ops/tensor.h"

namespace lockstep::op {

int expect_rows(std::string_view what, RowsView view, int count, int width);
int expect_vectors(std::string_view what, RowsView view, int count, int width);  // and a width of whole vectors

}  // namespace lockstep::op
