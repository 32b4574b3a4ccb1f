// Adapters for the contract's cases. A row's token chooses its adapter, so passes mix them.
#pragma once

#include "diagnostics/contract/inputs.h"
#include "diagnostics/contract/row_op.h"
#include "diagnostics/matrices/host_matrix.h"

namespace lockstep::contract {

inline constexpr int kCaseAdapters = 3;

// Of ranks 16 and 48, and one that changes only the first part.
class HostAdaptation {
 public:
  HostAdaptation(Trial& trial, int inputs, const std::vector<int>& widths) : inputs_(inputs) {
    loaded.parts = loaded.stride = static_cast<int>(widths.size());
    for (int part = 0; part < loaded.parts; ++part) loaded.starts[part + 1] = loaded.starts[part] + widths[part];
    for (int index = 0; index < kCaseAdapters * loaded.parts; ++index) {
      const int adapter = index / loaded.parts;
      const int rank = adapter == 1 ? 48 : adapter == 2 && index % loaded.parts > 0 ? 0 : 16;
      std::vector<Bf16>& values =
          values_.emplace_back(static_cast<size_t>(rank) * (inputs + widths[index % loaded.parts]));
      fill_with_noise(1000 + index + inputs, values);
      const Bf16* down = memory_.emplace_back(guarded(trial, "adapter", values)).data<Bf16>();
      changes_.push_back({down, down + ptrdiff_t{rank} * inputs, rank, 0.2F / std::sqrt(static_cast<float>(inputs))});
    }
    loaded.changes = memory_.emplace_back(guarded(trial, "changes", changes_)).data<LowRank>();
  }

  void add(int adapter, int part, std::span<const Approx> in, std::span<Approx> out) const {
    if (adapter == kNone) return;
    const LowRank& change = changes_[adapter * loaded.parts + part];
    const Approxes weights = exactly(to_floats(values_[adapter * loaded.parts + part]));
    const auto rank = static_cast<size_t>(change.rank);
    Approxes low(rank);
    for (size_t at = 0; at < rank; ++at)
      low[at] = rounded(dot_of(std::span(weights).subspan(at * inputs_, inputs_), in));
    for (size_t at = 0; at < out.size(); ++at)
      out[at] = out[at] + dot_of(std::span(weights).subspan(rank * (inputs_ + at), rank), low) * change.scale;
  }

  Adaptation loaded;

 private:
  int inputs_;
  std::vector<std::vector<Bf16>> values_;
  std::vector<LowRank> changes_;
  std::vector<GuardedBytes> memory_;
};

inline RowOp adapted_op(std::vector<Field> fields) {
  return {.fields = std::move(fields),
          .referenced_rows = 12,
          .vocabulary = kCaseAdapters + 1,
          .takes_batch = true,
          .adapts = true};
}

// The changes to both products of an MLP.
class MlpAdaptation {
 public:
  MlpAdaptation(Trial& trial, int width, int hidden)
      : first_(trial, width, {hidden, hidden}), second_(trial, hidden, {width}) {}

  void give_to(Mlp& mlp) const {
    mlp.gate_up_adaptation = std::make_shared<Adaptation>(first_.loaded);
    mlp.down_adaptation = std::make_shared<Adaptation>(second_.loaded);
  }

  [[nodiscard]] Approxes reference(int adapter, std::span<const HostMatrix> gate_up, const HostMatrix& down,
                                   const Approxes& in) const {
    Approxes sums[2];
    for (int part = 0; part < 2; ++part) first_.add(adapter, part, in, sums[part] = gate_up[part].times(in));
    for (size_t at = 0; at < sums[0].size(); ++at) sums[0][at] = rounded(silu_of(sums[0][at]) * sums[1][at]);
    Approxes out = down.times(sums[0]);
    for (Approx& value : out) value = rounded(value);
    second_.add(adapter, 0, sums[0], out);
    return out;
  }

 private:
  HostAdaptation first_;
  HostAdaptation second_;
};

}  // namespace lockstep::contract
