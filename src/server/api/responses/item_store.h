#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

namespace lockstep {

// The output items of recent responses, for clients that send them back by id. Each owner, which is an API key, has a
// room of its own: it neither finds another's items nor pushes them out. Any thread may use the store.
class ItemStore {
 public:
  static constexpr size_t kDefaultRoomBytes = size_t{64} << 20;

  explicit ItemStore(size_t room_bytes = kDefaultRoomBytes) : room_bytes_(room_bytes) {}

  // The items that were used longest ago make room. One that is larger than the room is not kept.
  void keep(const std::string& owner, const std::string& id, std::string json);
  std::optional<std::string> find(const std::string& owner, const std::string& id);

 private:
  struct Item {
    std::string id;
    std::string json;

    [[nodiscard]] size_t size_bytes() const;
  };
  struct Room {
    std::list<Item> items;  // the last used first
    std::unordered_map<std::string_view, std::list<Item>::iterator> by_id;
    size_t size_bytes = 0;
  };

  size_t room_bytes_;
  std::mutex mutex_;
  std::map<std::string, Room> rooms_;
};

}  // namespace lockstep
