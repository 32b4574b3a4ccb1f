#include "diagnostics/contract/activations.h"

#include <algorithm>

#include "diagnostics/contract/inputs.h"

namespace lockstep::contract {
namespace {

// The output's own rounding: half a unit in its last place. Results too small for a normal number may be flushed.
double last_rounding(const Field& field, Approx expected) {
  const double size = std::abs(expected.value) + expected.margin();
  return std::ldexp(1.0, std::ilogb(std::max(size, 0x1p-100)) - (field.fp32 ? 24 : 8));
}

// Written so that NaN strays.
bool strays(const Field& field, float found, Approx expected) {
  if (expected.variance == kUnchecked.variance) return false;
  return !(std::abs(found - expected.value) <= expected.margin() + last_rounding(field, expected));
}

}  // namespace

std::vector<float> Field::values_of(std::span<const Bf16> row) const {
  if (!fp32) return to_floats(row);
  std::vector<float> values(width);
  memcpy(values.data(), row.data(), row.size_bytes());
  return values;
}

GuardedRows::GuardedRows(Trial& trial, const Field& field, int count, bool spaced,
                         const std::function<void(int row, std::span<Bf16>)>& fill)
    : trial_(&trial),
      field_(field),
      count_(count),
      stride_(field.fp32 ? field.halves() : round_up(field.width, kRowAlignment) + (spaced ? kRowAlignment : 0)),
      dirt_(trial.dirt * 0x101),
      memory_(make_memory(fill)) {}

GuardedBytes GuardedRows::make_memory(const std::function<void(int row, std::span<Bf16>)>& fill) const {
  const size_t size = static_cast<size_t>(count_) * stride_;
  if (field_.role == Field::Role::kOutput) return {*trial_, field_.name, size * sizeof(Bf16)};
  std::vector<Bf16> contents(size);
  memset(contents.data(), trial_->dirt, size * sizeof(Bf16));
  trial_->pool.run(count_, stride_, [&](int row, int /*thread*/) {
    fill(row, std::span(contents).subspan(static_cast<size_t>(row) * stride_, field_.halves()));
  });
  return guarded(*trial_, field_.name, contents);
}

void GuardedRows::collect() {
  if (field_.role == Field::Role::kInput) return memory_.expect_unchanged();
  collected_ = memory_.read<Bf16>();
  for (int index = 0; index < count_; ++index) {
    for (int column = field_.halves(); column < stride_; ++column) {
      if (collected_[static_cast<size_t>(index) * stride_ + column].bits == dirt_) continue;
      return trial_->breach(Gate::kBounds, "{} row {} was written at column {}, past its width of {}", field_.name,
                            index, column, field_.width);
    }
  }
}

std::span<const Bf16> GuardedRows::row(int index) const {
  return std::span(collected_).subspan(static_cast<size_t>(index) * stride_, field_.halves());
}

int count_strays(const Field& field, std::span<const Bf16> row, std::span<const Approx> expected) {
  const std::vector<float> found = field.values_of(row);
  int count = 0;
  for (int column = 0; column < field.width; ++column) count += strays(field, found[column], expected[column]) ? 1 : 0;
  return count;
}

void expect_within_bounds(Trial& trial, const Field& field, const std::string& where, std::span<const Bf16> row,
                          std::span<const Approx> expected) {
  if (std::ssize(expected) != field.width) {
    fail("the reference of {} has {} values, not {}", field.name, expected.size(), field.width);
  }
  const std::vector<float> found = field.values_of(row);
  for (int column = 0; column < field.width; ++column) {
    const Approx wanted = expected[column];
    if (wanted.variance == kUnchecked.variance) continue;
    const double rounding = last_rounding(field, wanted);
    if (strays(field, found[column], wanted)) {
      return trial.breach(Gate::kReference,
                          "{} {} column {}: got {:.7g}, expected {:.7g} within {:.2g} ({} of {} stray)", field.name,
                          where, column, found[column], wanted.value, wanted.margin() + rounding,
                          count_strays(field, row, expected), field.width);
    }
    if (wanted.variance > 0) {
      trial.worst_error =
          std::max(trial.worst_error, (std::abs(found[column] - wanted.value) - rounding) / wanted.margin());
    }
  }
}

bool SameBits::compare(int row, std::span<const Bf16> found, std::span<const Bf16> expected) {
  compared_ += field_.width;
  if (memcmp(found.data(), expected.data(), found.size_bytes()) == 0) return false;
  const std::vector<float> got = field_.values_of(found);
  const std::vector<float> wanted = field_.values_of(expected);
  for (int column = 0; column < field_.width; ++column) {
    if (bits_of(got[column]) == bits_of(wanted[column])) continue;
    if (values_++ == 0) {
      first_ = fmt::format("row {} column {}: got {:.9g}, expected {:.9g}", row, column, got[column], wanted[column]);
    }
    const float difference = std::abs(got[column] - wanted[column]);
    if (std::isnan(difference) || difference > largest_) largest_ = difference;
  }
  return ++rows_ == 1;
}

void SameBits::report(Trial& trial, Gate gate, const std::string& note) const {
  if (rows_ == 0) return;
  trial.breach(gate, "{} {} ({} of {} values differ, in {} rows, by up to {:.2g}){}", field_.name, first_, values_,
               compared_, rows_, largest_, note);
}

void expect_misalignment_refused(Trial& trial, const Field& field, RowsView view,
                                 const std::function<void(RowsView)>& launch) {
  ++view.data;
  try {
    launch(view);
  } catch (const Error&) {
    return;
  }
  trial.breach(Gate::kBounds, "the op took a misaligned pointer to {}", field.name);
}

std::vector<float> read_row(Backend& backend, RowsView rows, int row) {
  std::vector<Bf16> values(rows.width);
  backend.device.download(values.data(), rows.row(row), values.size() * sizeof(Bf16));
  backend.device.wait();
  return to_floats(values);
}

void write_row(Backend& backend, RowsView rows, int row, std::span<const float> values) {
  std::vector<Bf16> narrowed(values.size());
  std::ranges::transform(values, narrowed.begin(), to_bf16);
  backend.device.upload(rows.row(row), narrowed.data(), narrowed.size() * sizeof(Bf16));
}

}  // namespace lockstep::contract
