#include "ops/ops.h"

#include "base/error.h"

namespace lockstep {

int op::expect_rows(std::string_view what, RowsView view, int count, int width) {
  if (view.empty()) fail("{}: the view is empty", what);
  if (view.count != count || view.width != width) {
    fail("{}: expected {} rows of {}, found {} of {}", what, count, width, view.count, view.width);
  }
  if (view.stride < view.width) fail("{}: the stride {} is less than the width {}", what, view.stride, view.width);
  if (reinterpret_cast<uintptr_t>(view.data) % (kRowAlignment * sizeof(Bf16)) != 0 ||
      view.stride % kRowAlignment != 0) {
    fail("{}: rows must start at multiples of {} bytes", what, kRowAlignment * sizeof(Bf16));
  }
  return count;
}

int op::expect_vectors(std::string_view what, RowsView view, int count, int width) {
  if (width <= 0 || width % kRowAlignment != 0) {
    fail("{}: expected a width that is a multiple of {}, found {}", what, kRowAlignment, width);
  }
  return expect_rows(what, view, count, width);
}

void Experts::check() const {
  if (chosen < 1 || chosen > count) fail("experts: cannot choose {} of {}", chosen, count);
}

int op::ScreenLogits::check() const {
  if (in.count > kMostScreenedRows) fail("screen: expected at most {} rows, found {}", kMostScreenedRows, in.count);
  if (sampling.column_tokens != nullptr) fail("screen: expected the whole vocabulary");
  expect_vectors("screen input", in, in.count, screen.inputs());
  expect_rows("screen output", out, in.count, screen.outputs());
  return Linear{matrix, in, out}.check();
}

int op::Accept::check() const {
  if (chain.batch.segment_count != batch.segment_count) {
    fail("accept: expected a chain of {} segments, found {}", batch.segment_count, chain.batch.segment_count);
  }
  return batch.segment_count;
}

const char* name_of(const Op& call) {
  return std::visit([](const auto& own) { return own.kName; }, call);
}

void Ops::run(const Op& call) {
  if (std::visit([](const auto& own) { return own.check(); }, call) > 0) queue(call);
}

}  // namespace lockstep
