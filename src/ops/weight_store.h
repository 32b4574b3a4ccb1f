#pragma once

#include <functional>
#include <span>

#include "checkpoint/source.h"
#include "ops/weights.h"

namespace lockstep {

// A coarse copy of a weight may be off by a sixteenth, or by 2^-17 of the largest of its 32 neighbours if that is more.
enum class Fidelity { kExact, kCoarse };

// Brings weights into a device's memory, packed for its ops.
class WeightStore {
 public:
  WeightStore() = default;
  WeightStore(const WeightStore&) = delete;
  WeightStore& operator=(const WeightStore&) = delete;
  virtual ~WeightStore() = default;

  virtual MatrixPtr load(std::span<const MatrixSource> parts, MatrixLayout layout) = 0;
  virtual Buffer load(std::span<const float> values) = 0;
  // The matrix that `load` would give, with no memory and no byte read. It serves dry runs only.
  [[nodiscard]] virtual MatrixPtr outline(std::span<const MatrixSource> parts, MatrixLayout layout) const = 0;

  // Within `loads`, `load` may return before it has read its parts, so that reading never pauses. The parts' bytes and
  // the matrices must live until this returns, and no op may use them before.
  virtual void load_together(const std::function<void()>& loads) { loads(); }
  // A hint within `loads`, before other work: these mapped bytes will be the codes of a matrix of one part. A store
  // may start on them, in as much memory again. It does not look at them before `load`.
  virtual void read_ahead(const ByteSource& /*codes*/) {}

  // A matrix of `rows` zero rows that can take rows of `full`, which is stacked from one part. A dry run's is an
  // outline. Null for EXL3, which stores no row apart from its neighbours.
  virtual MatrixPtr make_subset(const Matrix& full, int rows, Fidelity fidelity, RunKind kind) = 0;
  // Queues subset[first + i] = full[rows[i]]; `rows` is in the device's memory.
  virtual void fill_subset(Matrix& subset, const Matrix& full, int first, const int32_t* rows, int count) = 0;

  // A smaller copy of lm_head, for op::ScreenLogits. Null if the store has none for such a matrix.
  virtual MatrixPtr make_screen(const Matrix& /*full*/, RunKind /*kind*/) { return nullptr; }

  // Null if the store has none. The banks that are loaded into it keep it alive.
  virtual std::shared_ptr<ExpertCache> make_expert_cache(const ExpertSplit& /*split*/) { return nullptr; }
};

}  // namespace lockstep
