// The file behind each mapping, and what happens when another program cuts one short.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>

namespace lockstep {

// What the file system says of a file. The kernel moves both times before a write changes a byte, and no program can
// set `changed_ns` back.
struct FileStamp {
  uint64_t inode = 0;
  uint64_t links = 0;
  int64_t size_bytes = -1;
  int64_t modified_ns = 0;
  int64_t changed_ns = 0;

  bool operator==(const FileStamp&) const = default;
};

// One that equals no file's, if the file is out of reach.
FileStamp stamp_of(int descriptor);

// A read past the end of a file that has shrunk raises SIGBUS. It ends the program with the file's name, unless the
// file `is_watched`: then the mapping turns to zeros, and the watcher finds that the file `has_faulted`.
class MappedFiles {
 public:
  struct File {
    const std::byte* data = nullptr;
    size_t size_bytes = 0;
    int descriptor = -1;
    std::string path;
    FileStamp stamp;  // under which it last held the bytes that it was opened with
    std::chrono::steady_clock::time_point opened_at = std::chrono::steady_clock::now();
    std::string hash;  // of those bytes, once it is known
    std::atomic<bool> is_watched = false;
    std::atomic<bool> has_faulted = false;
  };

  // Never destroyed: a mapping may outlive any static object.
  static MappedFiles& all();

  // Takes the descriptor.
  void add(const std::byte* data, int descriptor, const FileStamp& stamp, std::string path);
  void close_file(const std::byte* data);
  // Null for other memory. Valid while its mapping lives.
  File* holding(const std::byte* at);

 private:
  MappedFiles();

  std::mutex mutex_;
  std::map<const std::byte*, File> files_;
};

}  // namespace lockstep
