#include "engine/memory/lane_store.h"

#include <algorithm>

namespace lockstep {
namespace {

Buffer allocate_items(Device& device, size_t item_bytes, int count) {
  return device.allocate(std::max<size_t>(item_bytes * count, 256));
}

}  // namespace

LaneStore::LaneStore(Device& device, const LayerBytes& bytes, const StoreSizes& sizes)
    : device_(device),
      sizes_(sizes),
      slots_(allocate_items(device, bytes.slot, sizes.slots)),
      log_(allocate_items(device, bytes.log_row, sizes.log_rows)),
      pages_(allocate_items(device, bytes.page, sizes.pages + 1)),
      page_table_(allocate_items(device, sizeof(int32_t) * sizes.pages_per_lane, sizes.lanes)),
      host_page_table_(device.allocate_staging(page_table_.size_bytes())),
      memory_{slots_.data(),
              bytes.slot,
              log_.data(),
              bytes.log_row,
              pages_.data(),
              bytes.page,
              page_table_.data<int32_t>(),
              sizes.pages_per_lane} {
  const std::vector<std::byte> zeros(bytes.page);
  if (bytes.page > 0) device.upload(memory_.pages + bytes.page * sizes.pages, zeros.data(), zeros.size());
  std::fill_n(host_page_table_.data(), page_table_.size_bytes(), std::byte{0});
  device.upload(page_table_.data(), host_page_table_.data(), page_table_.size_bytes());
  device.wait();
}

void LaneStore::map_page(int lane, int index, int page) {
  const int entry = lane * sizes_.pages_per_lane + index;
  host_page_table_.data<int32_t>()[entry] = page;
  if (changes_.empty() || changes_.back().first + changes_.back().count != entry) changes_.push_back({entry, 0});
  ++changes_.back().count;
}

void LaneStore::flush_page_table() {
  for (const Change& change : changes_) {
    device_.upload(page_table_.data<int32_t>() + change.first, host_page_table_.data<int32_t>() + change.first,
                   change.count * sizeof(int32_t));
  }
  changes_.clear();
}

void LaneStore::copy_slot(int to, int from) {
  const size_t bytes = memory_.slot_bytes;
  if (bytes > 0) device_.copy(memory_.slots + bytes * to, memory_.slots + bytes * from, bytes);
}

void LaneStore::copy_page(int to, int from) {
  const size_t bytes = memory_.page_bytes;
  if (bytes > 0 && to != from) device_.copy(memory_.pages + bytes * to, memory_.pages + bytes * from, bytes);
}

void LaneStore::clear_page(int page) { copy_page(page, sizes_.pages); }

}  // namespace lockstep
