// Rows in guarded memory, and the two ways in which they are judged.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "diagnostics/contract/approx.h"
#include "diagnostics/contract/trial.h"

namespace lockstep::contract {

// One argument of an op that has a row for each row of the pass.
struct Field {
  enum class Role : int { kInput, kOutput, kUpdated };

  std::string name;
  int width = 0;
  Role role = Role::kInput;
  bool fp32 = false;  // such rows are packed, and each value is held as two Bf16

  [[nodiscard]] int halves() const { return fp32 ? 2 * width : width; }
  [[nodiscard]] std::vector<float> values_of(std::span<const Bf16> row) const;
};

class GuardedRows {
 public:
  // An output starts as dirt, and any other field as `fill` leaves each row. `spaced` leaves dirt between the rows.
  GuardedRows(Trial& trial, const Field& field, int count, bool spaced,
              const std::function<void(int row, std::span<Bf16>)>& fill);

  [[nodiscard]] RowsView view() const { return {memory_.data<Bf16>(), count_, field_.width, stride_}; }

  // Checks all that must not have changed (gate 4). After it, `row` gives what the op wrote.
  void collect();
  [[nodiscard]] std::span<const Bf16> row(int index) const;

 private:
  [[nodiscard]] GuardedBytes make_memory(const std::function<void(int row, std::span<Bf16>)>& fill) const;

  Trial* trial_;
  Field field_;
  int count_;
  int stride_;
  uint16_t dirt_;
  GuardedBytes memory_;
  std::vector<Bf16> collected_;
};

// How many of a row's values are outside their bounds.
int count_strays(const Field& field, std::span<const Bf16> row, std::span<const Approx> expected);

// Gate 1. `where` names the row.
void expect_within_bounds(Trial& trial, const Field& field, const std::string& where, std::span<const Bf16> row,
                          std::span<const Approx> expected);

// Compares the rows of one pass bit for bit with what they gave before, and reports the first that differs.
class SameBits {
 public:
  explicit SameBits(const Field& field) : field_(field) {}

  // Returns whether this row is the first to differ.
  bool compare(int row, std::span<const Bf16> found, std::span<const Bf16> expected);
  void report(Trial& trial, Gate gate, const std::string& note = {}) const;

 private:
  const Field& field_;
  std::string first_;
  int rows_ = 0;
  int64_t values_ = 0;
  int64_t compared_ = 0;
  float largest_ = 0;
};

// Gate 4. No backend handles a view that starts between two vectors, so `launch` must throw when given one.
void expect_misalignment_refused(Trial& trial, const Field& field, RowsView view,
                                 const std::function<void(RowsView)>& launch);

// For controls, which plant their faults from the host.
std::vector<float> read_row(Backend& backend, RowsView rows, int row);
void write_row(Backend& backend, RowsView rows, int row, std::span<const float> values);

}  // namespace lockstep::contract
