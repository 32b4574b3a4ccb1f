#pragma once

#include <condition_variable>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "engine/cache/prefix_piece.h"

namespace lockstep {

// Pieces of prefixes on a disk, a file each, which other servers may add and remove at any time. Its own threads do all
// the work, so no call waits for the disk. A file appears whole or not at all, and is checked when it is read.
class PrefixFolder {
 public:
  // Makes the folder if need be, for its owner alone. Throws an Error if it cannot be written.
  static void prepare(const std::filesystem::path& path);

  PrefixFolder(std::filesystem::path path, size_t cap_bytes);

  [[nodiscard]] size_t cap_bytes() const { return cap_bytes_; }
  [[nodiscard]] size_t size_bytes() const;
  [[nodiscard]] bool is_writing() const { return writes_ > 0; }
  [[nodiscard]] bool is_failing() const { return failing_; }  // its last write did
  [[nodiscard]] bool has(const std::string& name) const;
  void add_names(const std::string& start, std::vector<std::string>& names) const;

  // Both leave the piece kReady, or a read kLost. `depth` counts the pieces before it in its prefix.
  void read(PrefixPiece& piece);
  void write(PrefixPiece& piece, size_t depth);
  // Marks a prefix's pieces as used. The later ones count as older, so they are the first to be removed.
  void touch(std::vector<std::string> names);

 private:
  struct File {
    size_t size_bytes = 0;
    int64_t used_ns = 0;
  };
  using Lock = std::unique_lock<std::mutex>;

  using Jobs = std::deque<std::function<void()>>;

  void offer(Jobs& jobs, std::function<void()> job);
  void serve(const std::stop_token& stop, Jobs& jobs);
  void scan();
  void make_room(size_t size_bytes);
  void remove(const std::string& name);
  void store(const PrefixPiece& piece, int64_t used_ns);

  std::filesystem::path path_;
  size_t cap_bytes_;
  std::atomic<int> writes_ = 0;
  std::atomic<bool> failing_ = false;
  int64_t scanned_ns_ = 0;  // the folder's time of change at the last listing

  mutable std::mutex mutex_;
  std::map<std::string, File> files_;
  size_t size_bytes_ = 0;
  std::condition_variable_any offered_;
  Jobs reads_;    // for several threads
  Jobs changes_;  // for one, which also lists the folder
  std::vector<std::jthread> threads_;
};

}  // namespace lockstep
