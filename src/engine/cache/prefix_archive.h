#pragma once

#include <deque>
#include <list>
#include <optional>

#include "engine/cache/host_blocks.h"
#include "engine/cache/prefix_folder.h"
#include "engine/cache/prefix_key.h"
#include "engine/cache/reading_cost.h"
#include "engine/clock.h"
#include "engine/round/workspace.h"

namespace lockstep {

// A prefix on its way back into a lane.
struct Restoration {
  int length = 0;
  int held_tokens = 0;                            // that the lane had before
  std::vector<std::string> names;                 // of all its pieces
  size_t next = 0;                                // the first that the lane lacks
  std::deque<std::shared_ptr<PrefixPiece>> held;  // from that one on, as far as they are in host memory or coming
  size_t disk_bytes = 0;
  Instant start = now();
};

// The prompt cache beyond the device: in host memory, and in a folder if one is named. The least recently used piece
// goes first, and a prefix's later pieces count as older than its earlier ones. It works between rounds.
class PrefixArchive {
 public:
  enum class Progress { kUnderWay, kDone, kFailed };

  PrefixArchive(Workspace& workspace, const EngineOptions& options);

  [[nodiscard]] bool has_folder() const { return folder_.has_value(); }
  [[nodiscard]] bool is_writing() const { return folder_ && folder_->is_writing(); }
  void describe(EngineStats& stats) const;
  void note_pass(int prompt_rows, double seconds) { reading_.observe(prompt_rows, seconds); }
  // Makes ready for so many bytes of the device's cache.
  void expect(size_t size_bytes);

  // Copies what it lacks of a prefix that is worth it. False if some must wait until the disk has caught up.
  bool keep(const PrefixKey& key, int length, int slot, std::span<const int> pages);
  // The longest prefix past `held` and up to `limit`, if it comes back sooner than it is read.
  std::unique_ptr<Restoration> find(const PrefixKey& key, int held, int limit);
  // Uploads what has arrived. A failure leaves the slot as it was, and pages that are right as far as they are written.
  Progress restore(Restoration& restoration, int slot, std::span<const int> pages);

 private:
  using Pieces = std::list<std::shared_ptr<PrefixPiece>>;

  [[nodiscard]] bool is_stored(const std::string& name) const;
  [[nodiscard]] std::vector<std::string> page_names(const PrefixKey& key, int length) const;
  [[nodiscard]] std::string name_before(const PrefixKey& key, std::span<const std::string> pages) const;
  [[nodiscard]] std::string end_name(const PrefixKey& key, std::span<const std::string> pages, int length) const;
  [[nodiscard]] int longest_end(const PrefixKey& key, std::span<const std::string> pages, int held, int limit) const;
  // Where piece `index` of a prefix lies on the device, a block at a time.
  [[nodiscard]] std::vector<std::span<std::byte>> device_parts(size_t index, int length, int slot,
                                                               std::span<const int> pages) const;
  // Null if there is no room now.
  std::shared_ptr<PrefixPiece> make_piece(const std::string& name, std::span<const std::span<std::byte>> shape);
  Pieces::iterator drop(Pieces::iterator piece);
  void touch(const std::vector<std::string>& names);
  void finish_copies(size_t size_bytes, Instant start);

  Device& device_;
  size_t ranks_;  // a piece holds the shares of all
  LaneMemory memory_;
  std::string root_;
  bool archives_all_;
  ReadingCost reading_;
  double copy_bytes_per_second_ = 20e9;
  double disk_bytes_per_second_ = 1e9;
  uint64_t restored_tokens_ = 0;

  HostBlocks blocks_;
  Pieces pieces_;  // the least recently used first
  std::map<std::string, Pieces::iterator> by_name_;
  std::optional<PrefixFolder> folder_;  // last: its threads use the pieces
};

}  // namespace lockstep
