#include "diagnostics/verify/op_watcher.h"

#include "base/restoring.h"

namespace lockstep {

size_t OpWatcher::reserve_scratch(const std::function<void()>& largest, RunKind kind) {
  const Restoring reserving(reserving_, true);
  return inner_.ops.reserve_scratch(largest, kind);
}

void OpWatcher::queue(const Op& call) {
  inner_.ops.run(call);
  if (!reserving_) after_op(call);
}

std::vector<uint64_t> OpWatcher::hash_rows(RowsView rows) const {
  const std::vector<Bf16> values = inner_.device.fetch(rows.data, rows.row(rows.count - 1) + rows.width - rows.data);
  std::vector<uint64_t> hashes;
  hashes.reserve(rows.count);
  for (int row = 0; row < rows.count; ++row) {
    const auto* bytes = reinterpret_cast<const char*>(&values[static_cast<size_t>(row) * rows.stride]);
    hashes.push_back(std::hash<std::string_view>()({bytes, rows.width * sizeof(Bf16)}));
  }
  return hashes;
}

RowsView output_of(const Op& call) {
  if (const auto* write = std::get_if<op::HcWrite>(&call)) return write->residuals.values;
  return std::visit(
      [](const auto& own) {
        if constexpr (requires { own.out; }) return own.out;
        return RowsView{};
      },
      call);
}

}  // namespace lockstep
