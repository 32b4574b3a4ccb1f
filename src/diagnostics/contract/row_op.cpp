#include "diagnostics/contract/row_op.h"

#include <algorithm>

#include "diagnostics/contract/inputs.h"

namespace lockstep::contract {
namespace {

// Both sides of every count at which a backend changes its kernel or its tile.
constexpr int kRowCounts[] = {2,   3,   4,   5,   8,   9,   16,  17,  31,  32,   33,   48,   49,   64,  65,
                              127, 128, 129, 192, 256, 257, 511, 512, 513, 1024, 1025, 1536, 2049, 4218};
constexpr int kQuickRowCounts[] = {2, 3, 6, 9, 17, 33, 65, 140};  // one for each kernel

struct Place {
  int distinct_row = 0;
  int poison = kNone;
  bool dead = false;
};

class RowCheck {
 public:
  RowCheck(Trial& trial, const RowOp& op)
      : trial_(trial),
        op_(op),
        most_rows_(std::min(op.most_rows, trial.settings.max_rows)),
        distinct_(std::min(op.distinct_rows, trial.settings.quick ? 3 : std::max(6, most_rows_ / 8))),
        inputs_(distinct_),
        alone_(distinct_) {
    for (int row = 0; row < distinct_; ++row) {
      for (int field = 0; field < std::ssize(op.fields); ++field) inputs_[row].push_back(draw_input(row, field));
    }
  }

  void check_reference() {
    trial_.shape = "1 row";
    for (int row = 0; row < distinct_; ++row) {
      const std::vector<GuardedRows> results = run({{row}}, op_.launch, true);
      alone_[row].resize(results.size());
      for (const int field : written_fields()) {
        alone_[row][field].assign(results[field].row(0).begin(), results[field].row(0).end());
        trial_.note_bits(std::as_bytes(results[field].row(0)));
      }
    }
    const int count = std::min(distinct_, op_.referenced_rows);
    std::vector<std::vector<Approxes>> expected(count);
    trial_.pool.run(count, 1 << 20, [&](int row, int /*thread*/) { expected[row] = op_.reference(exact_inputs(row)); });
    for (int row = 0; row < count; ++row) {
      for (const int field : written_fields()) {
        expect_within_bounds(trial_, op_.fields[field], fmt::format("of input {}", row), alone_[row][field],
                             expected[row].at(field));
      }
    }
    if (!op_.variant || trial_.settings.quick) return;
    for (const int rows : up_to_most({1, 40, 300})) {
      trial_.shape = fmt::format("{} rows of the variant", rows);
      const std::vector<Place> places = shuffled(rows);
      compare(Gate::kReference, places, run(places, op_.variant, true));
    }
  }

  void check_invariance(std::span<const int> counts) {
    for (const int rows : up_to_most({counts.begin(), counts.end()})) {
      trial_.shape = fmt::format("{} rows", rows);
      std::vector<Place> places = shuffled(rows);
      if (op_.takes_batch && rows % 2 == 1) {
        for (int row = rows - 1; row > 0; row -= 7) places[row] = {0, 0, true};
      }
      compare(Gate::kInvariance, places, run(places, op_.launch, true));
    }
  }

  // A pass of NaN dirties the scratch before each run. These go straight to the backend's queue, unprofiled.
  void check_repeat() {
    for (const int rows : up_to_most({4, 70})) {
      const std::vector<Place> places = shuffled(rows);
      std::vector<Place> poisoned = places;
      for (const uint8_t dirt : {0x7F, 0x00, 0xC5, 0x3C, 0xFF}) {
        trial_.shape = fmt::format("{} rows over bytes of {:#04x}", rows, dirt);
        trial_.dirt = dirt;
        for (Place& place : poisoned) place.poison = dirt % 2;
        if (dirt > 0x70) run(poisoned, op_.launch, false);
        compare(Gate::kRepeat, places, run(places, op_.launch, false));
      }
    }
  }

  void check_containment() {
    for (const int rows : up_to_most({6, 13, 30, 70, 300})) {
      trial_.shape = fmt::format("{} rows, every other one NaN, infinite or subnormal", rows);
      std::vector<Place> places = shuffled(rows);
      for (int row = 1; row < rows; row += 2) places[row].poison = row / 2;
      compare(Gate::kContainment, places, run(places, op_.launch, true));
    }
  }

  void check_misalignment() {
    for (size_t field = 0; field < op_.fields.size(); ++field) {
      if (op_.fields[field].fp32) continue;
      trial_.shape = "1 row";
      std::vector<GuardedRows> fields = make_fields({{0}});
      const GuardedBytes rows = guarded(trial_, "the batch's rows", std::vector{row_of({0}, 0)});
      RowPass pass{views_of(fields), {rows.data<RowInfo>(), nullptr, 1}};
      expect_misalignment_refused(trial_, op_.fields[field], pass.views[field], [&](RowsView moved) {
        pass.views[field] = moved;
        op_.launch(pass);
      });
      for (GuardedRows& memory : fields) memory.collect();
    }
  }

 private:
  [[nodiscard]] std::vector<Bf16> draw_input(int row, int index) const {
    const Field& field = op_.fields[index];
    if (field.role == Field::Role::kOutput) return {};
    std::vector<Bf16> values(field.halves());
    fill_with_noise(row * op_.fields.size() + index, values);
    if (op_.shape_input) op_.shape_input(row, index, values);
    return values;
  }

  [[nodiscard]] RowInfo row_of(Place place, int position) const {
    if (place.dead) return {};
    Dice dice(place.distinct_row);
    const Token edges[] = {op_.vocabulary - 1, 0};
    const Token token = place.distinct_row < 2 ? edges[place.distinct_row] : dice.below(op_.vocabulary);
    return {.segment = 0,
            .position = position,
            .token = token,
            .next_token = dice.below(op_.vocabulary),
            .adapter = op_.adapts ? token - 1 : kNone};
  }

  [[nodiscard]] RowInputs exact_inputs(int row) const {
    RowInputs inputs{row_of({row}, 0)};
    for (size_t field = 0; field < op_.fields.size(); ++field) {
      const std::vector<Bf16>& stored = inputs_[row][field];
      inputs.fields.push_back(stored.empty() ? Approxes{} : exactly(op_.fields[field].values_of(stored)));
    }
    return inputs;
  }

  [[nodiscard]] std::vector<int> written_fields() const {
    std::vector<int> written;
    for (int field = 0; field < std::ssize(op_.fields); ++field) {
      if (op_.fields[field].role != Field::Role::kInput) written.push_back(field);
    }
    return written;
  }

  [[nodiscard]] std::vector<int> up_to_most(std::vector<int> counts) const {
    for (int& count : counts) count = std::min(count, most_rows_);
    counts.erase(std::unique(counts.begin(), counts.end()), counts.end());
    return counts;
  }

  // Low rows come up far more often, so that experts get groups of every size.
  std::vector<Place> shuffled(int rows) {
    std::vector<Place> places(rows);
    for (Place& place : places)
      place.distinct_row = dice_.below(dice_.below(2) == 0 ? distinct_ : 1 + dice_.below(distinct_));
    return places;
  }

  std::vector<GuardedRows> make_fields(const std::vector<Place>& places) {
    const bool spaced = ++passes_ % 3 != 0;
    std::vector<GuardedRows> fields;
    fields.reserve(op_.fields.size());
    for (size_t field = 0; field < op_.fields.size(); ++field) {
      fields.emplace_back(trial_, op_.fields[field], std::ssize(places), spaced, [&](int row, std::span<Bf16> values) {
        std::ranges::copy(inputs_[places[row].distinct_row][field], values.begin());
        if (places[row].poison != kNone) poison(places[row].poison, values);
      });
    }
    return fields;
  }

  static std::vector<RowsView> views_of(const std::vector<GuardedRows>& fields) {
    std::vector<RowsView> views(fields.size());
    std::ranges::transform(fields, views.begin(), &GuardedRows::view);
    return views;
  }

  std::vector<GuardedRows> run(const std::vector<Place>& places, const std::function<void(const RowPass&)>& launch,
                               bool profiled) {
    const auto count = static_cast<int>(places.size());
    std::vector<RowInfo> rows(count);
    for (int row = 0; row < count; ++row) rows[row] = row_of(places[row], row);
    const GuardedBytes row_table = guarded(trial_, "the batch's rows", rows);
    const GuardedBytes segment = guarded(trial_, "the batch's segment", std::vector{Segment{.rows = count}});
    std::vector<GuardedRows> fields = make_fields(places);
    const RowPass pass{views_of(fields), {row_table.data<RowInfo>(), segment.data<Segment>(), count, 1}};
    trial_.launch([&] { launch(pass); }, profiled);
    if (op_.tamper) op_.tamper(pass);
    for (GuardedRows& field : fields) field.collect();
    row_table.expect_unchanged();
    segment.expect_unchanged();
    return fields;
  }

  void compare(Gate gate, const std::vector<Place>& places, const std::vector<GuardedRows>& results) {
    for (const int field : written_fields()) {
      SameBits same(op_.fields[field]);
      for (int row = 0; row < std::ssize(places); ++row) {
        if (places[row].poison != kNone) continue;
        same.compare(row, results[field].row(row), alone_[places[row].distinct_row][field]);
      }
      same.report(trial_, gate);
    }
  }

  Trial& trial_;
  const RowOp& op_;
  int most_rows_;
  int distinct_;
  std::vector<std::vector<std::vector<Bf16>>> inputs_;  // [distinct row][field]
  std::vector<std::vector<std::vector<Bf16>>> alone_;
  Dice dice_{1};
  int passes_ = 0;
};

}  // namespace

void check_row_op(Trial& trial, const RowOp& op) {
  RowCheck check(trial, op);
  check.check_reference();
  if (trial.settings.quick) return check.check_invariance(kQuickRowCounts);
  check.check_invariance(kRowCounts);
  check.check_repeat();
  check.check_containment();
  check.check_misalignment();
}

}  // namespace lockstep::contract
