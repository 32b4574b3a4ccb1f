#include "backends/cpu/ops/share.h"

#include "backends/cpu/ops/ops.h"

namespace lockstep {

SharedRows::SharedRows(Context& work, const ColumnSplit& split, RowsView whole, RowsView own)
    : work_(work), split_(split), whole_(whole), own_(whole) {
  if (!split.is_split()) return;
  own_ = (own.empty() ? work.take_rows(whole.count, split.widest()) : own).columns(0, split.own());
  all_ = work.take<Bf16>(split.place.ranks * whole.count, own_.stride).data;
}

void SharedRows::share() const {
  if (!split_.is_split()) return;
  RowsView gathered = own_.columns(0, split_.widest());
  const size_t sent = ColumnSplit::sent_values(gathered);
  if (split_.place.exchange != nullptr) {
    split_.place.exchange->gather(own_.data, all_, sent * sizeof(Bf16));
    gathered.data = all_;
  }
  work_.pool.run(whole_.count, whole_.width, [&](int row, int /*thread*/) {
    for (int column = 0; column < whole_.width; column += kRowAlignment)
      std::copy_n(gathered.row(row) + split_.find(column, sent), kRowAlignment, whole_.row(row) + column);
  });
}

void cpu_run(Context& work, const op::Share& call) {
  if (call.is_in_place()) return work.reserving ? void() : call.exchange_in_place();
  const SharedRows rows(work, call.split, call.out, call.in);
  if (!work.reserving) rows.share();
}

}  // namespace lockstep
