#include "server/api/responses/item_store.h"

#include <utility>

namespace lockstep {

size_t ItemStore::Item::size_bytes() const {
  constexpr size_t kBookkeepingBytes = 192;  // a node of the list and one of the map
  return id.size() + json.size() + kBookkeepingBytes;
}

void ItemStore::keep(const std::string& owner, const std::string& id, std::string json) {
  Item item{id, std::move(json)};
  if (item.size_bytes() > room_bytes_) return;
  const std::lock_guard lock(mutex_);
  Room& room = rooms_[owner];
  if (room.by_id.contains(id)) return;
  room.size_bytes += item.size_bytes();
  room.items.push_front(std::move(item));
  room.by_id.emplace(room.items.front().id, room.items.begin());
  while (room.size_bytes > room_bytes_) {
    room.size_bytes -= room.items.back().size_bytes();
    room.by_id.erase(room.items.back().id);
    room.items.pop_back();
  }
}

std::optional<std::string> ItemStore::find(const std::string& owner, const std::string& id) {
  const std::lock_guard lock(mutex_);
  Room& room = rooms_[owner];
  const auto found = room.by_id.find(id);
  if (found == room.by_id.end()) return std::nullopt;
  room.items.splice(room.items.begin(), room.items, found->second);
  return found->second->json;
}

}  // namespace lockstep
