#include "engine/cache/prefix_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <system_error>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/tensors.h"

namespace lockstep {
namespace {

// A file holds a checksum of its name and its piece, and then the piece.
constexpr std::string_view kPieceSuffix = ".prefix";
constexpr std::string_view kUnfinishedMark = ".prefix.part-";
constexpr int64_t kSecondNs = 1'000'000'000;
constexpr int kPieceReaders = 4;

using OpenFile = std::unique_ptr<std::FILE, decltype([](std::FILE* file) { static_cast<void>(std::fclose(file)); })>;

int64_t nanoseconds_of(timespec time) { return time.tv_sec * kSecondNs + time.tv_nsec; }

int64_t wall_nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

int64_t use_time(size_t depth) { return wall_nanoseconds() - static_cast<int64_t>(depth) * (kSecondNs / 1000); }

void set_use_time(const std::string& path, int64_t used_ns) {
  const timespec time{used_ns / kSecondNs, used_ns % kSecondNs};
  utimensat(AT_FDCWD, path.c_str(), std::array{time, time}.data(), AT_SYMLINK_NOFOLLOW);
}

std::string piece_path(const std::filesystem::path& folder, const std::string& name) {
  return folder / (name + std::string(kPieceSuffix));
}

uint64_t checksum_of(const PrefixPiece& piece) {
  uint64_t sum = hash_bytes(piece.name);
  for (const auto part : piece.parts) sum = hash_bytes({reinterpret_cast<const char*>(part.data()), part.size()}, sum);
  return sum;
}

// Another user's file could hold anything.
bool is_own_file(const struct stat& facts) { return S_ISREG(facts.st_mode) && facts.st_uid == geteuid(); }

bool load_piece(const std::string& path, const PrefixPiece& piece) {
  const OpenFile file(std::fopen(path.c_str(), "rbe"));
  struct stat facts {};
  uint64_t sum = 0;
  if (!file || fstat(fileno(file.get()), &facts) != 0 || !is_own_file(facts)) return false;
  if (std::cmp_not_equal(facts.st_size, sizeof sum + piece.size_bytes())) return false;
  const auto take = [&](std::span<std::byte> part) { return std::fread(part.data(), part.size(), 1, file.get()) == 1; };
  return take(std::as_writable_bytes(std::span(&sum, 1))) && std::ranges::all_of(piece.parts, take) &&
         sum == checksum_of(piece);
}

}  // namespace

void PrefixFolder::prepare(const std::filesystem::path& path) {
  std::error_code error;
  if (std::filesystem::create_directories(path, error))
    std::filesystem::permissions(path, std::filesystem::perms::owner_all, error);
  if (!error && access(path.c_str(), R_OK | W_OK | X_OK) != 0) error.assign(errno, std::generic_category());
  if (error) fail("--prompt-cache-dir {}: {}", path.string(), error.message());
}

PrefixFolder::PrefixFolder(std::filesystem::path path, size_t cap_bytes)
    : path_(std::move(path)), cap_bytes_(cap_bytes) {
  prepare(path_);
  scan();
  offer(changes_, [this] { make_room(0); });
  threads_.emplace_back([this](const std::stop_token& stop) { serve(stop, changes_); });
  for (int reader = 0; reader < kPieceReaders; ++reader)
    threads_.emplace_back([this](const std::stop_token& stop) { serve(stop, reads_); });
}

size_t PrefixFolder::size_bytes() const {
  const Lock lock(mutex_);
  return size_bytes_;
}

bool PrefixFolder::has(const std::string& name) const {
  const Lock lock(mutex_);
  return files_.contains(name);
}

void PrefixFolder::add_names(const std::string& start, std::vector<std::string>& names) const {
  const Lock lock(mutex_);
  add_names_starting(files_, start, names);
}

void PrefixFolder::read(PrefixPiece& piece) {
  piece.state = PrefixPiece::State::kReading;
  offer(reads_, [this, &piece] {
    const bool is_whole = load_piece(piece_path(path_, piece.name), piece);
    if (!is_whole) remove(piece.name);
    piece.state = is_whole ? PrefixPiece::State::kReady : PrefixPiece::State::kLost;
  });
}

void PrefixFolder::write(PrefixPiece& piece, size_t depth) {
  piece.state = PrefixPiece::State::kWriting;
  ++writes_;
  offer(changes_, [this, &piece, used_ns = use_time(depth)] {
    store(piece, used_ns);
    piece.state = PrefixPiece::State::kReady;
    --writes_;
  });
}

void PrefixFolder::touch(std::vector<std::string> names) {
  offer(changes_, [this, names = std::move(names)] {
    for (size_t depth = names.size(); depth-- > 0;) {
      const int64_t used_ns = use_time(depth);
      set_use_time(piece_path(path_, names[depth]), used_ns);
      const Lock lock(mutex_);
      if (const auto file = files_.find(names[depth]); file != files_.end()) file->second.used_ns = used_ns;
    }
  });
}

void PrefixFolder::offer(Jobs& jobs, std::function<void()> job) {
  {
    const Lock lock(mutex_);
    jobs.push_back(std::move(job));
  }
  offered_.notify_all();
}

void PrefixFolder::serve(const std::stop_token& stop, Jobs& jobs) {
  constexpr std::chrono::seconds kScanInterval(1);
  for (auto next_scan = std::chrono::steady_clock::now() + kScanInterval; !stop.stop_requested();) {
    Lock lock(mutex_);
    std::function<void()> job;
    if (offered_.wait_until(lock, stop, next_scan, [&] { return !jobs.empty(); })) {
      job = std::move(jobs.front());
      jobs.pop_front();
    }
    lock.unlock();
    if (job) job();
    if (std::chrono::steady_clock::now() < next_scan) continue;
    if (&jobs == &changes_) {
      scan();
      make_room(0);
    }
    next_scan = std::chrono::steady_clock::now() + kScanInterval;
  }
}

void PrefixFolder::scan() {
  constexpr int64_t kAbandonedNs = 60 * kSecondNs;
  struct stat facts {};
  const int64_t changed_ns = stat(path_.c_str(), &facts) == 0 ? nanoseconds_of(facts.st_mtim) : -1;
  if (changed_ns == scanned_ns_) return;
  // A second change in the same tick of the file system's clock would not show.
  scanned_ns_ = wall_nanoseconds() - changed_ns > 2 * kSecondNs ? changed_ns : 0;
  std::map<std::string, File> files;
  size_t total = 0;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path_, error), end; entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    const bool is_ours = name.find_first_not_of("0123456789abcdef-") >= kPieceNameDigits;
    if (!is_ours || lstat(entry->path().c_str(), &facts) != 0 || !is_own_file(facts)) continue;
    if (name.ends_with(kPieceSuffix)) {
      files[entry->path().stem()] = {static_cast<size_t>(facts.st_size), nanoseconds_of(facts.st_mtim)};
      total += facts.st_size;
    } else if (name.find(kUnfinishedMark) != std::string::npos) {
      if (wall_nanoseconds() - nanoseconds_of(facts.st_ctim) > kAbandonedNs) unlink(entry->path().c_str());
      scanned_ns_ = 0;
    }
  }
  const Lock lock(mutex_);
  files_.swap(files);
  size_bytes_ = total;
}

// It frees a little more than it must, so that it seldom has to sort.
void PrefixFolder::make_room(size_t size_bytes) {
  if (this->size_bytes() + size_bytes <= cap_bytes_) return;
  std::vector<std::pair<int64_t, std::string>> by_age;
  {
    const Lock lock(mutex_);
    for (const auto& [name, file] : files_) by_age.emplace_back(file.used_ns, name);
  }
  std::ranges::sort(by_age);
  for (const auto& [used_ns, name] : by_age) {
    if (this->size_bytes() + size_bytes <= cap_bytes_ - cap_bytes_ / 64) break;
    remove(name);
  }
}

void PrefixFolder::remove(const std::string& name) {
  unlink(piece_path(path_, name).c_str());
  const Lock lock(mutex_);
  if (const auto file = files_.extract(name)) size_bytes_ -= file.mapped().size_bytes;
}

void PrefixFolder::store(const PrefixPiece& piece, int64_t used_ns) {
  const uint64_t sum = checksum_of(piece);
  const size_t size_bytes = sizeof sum + piece.size_bytes();
  make_room(size_bytes);
  std::string unfinished = path_ / (piece.name + std::string(kUnfinishedMark) + "XXXXXX");
  const int descriptor = mkostemp(unfinished.data(), O_CLOEXEC);  // for its owner alone
  const OpenFile file(descriptor < 0 ? nullptr : fdopen(descriptor, "wb"));
  const auto put = [&](std::span<const std::byte> part) {
    return std::fwrite(part.data(), part.size(), 1, file.get()) == 1;
  };
  const std::string path = piece_path(path_, piece.name);
  if (!file || !put(std::as_bytes(std::span(&sum, 1))) || !std::ranges::all_of(piece.parts, put) ||
      std::fflush(file.get()) != 0 || std::rename(unfinished.c_str(), path.c_str()) != 0) {
    const std::string cause = std::generic_category().message(errno);
    if (file) unlink(unfinished.c_str());
    if (!failing_.exchange(true)) log_info("prefixes cannot be saved in {}: {}", path_.string(), cause);
    return;
  }
  failing_ = false;
  set_use_time(path, used_ns);
  const Lock lock(mutex_);
  if (files_.insert_or_assign(piece.name, File{size_bytes, used_ns}).second) size_bytes_ += size_bytes;
}

}  // namespace lockstep
