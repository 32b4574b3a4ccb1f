#include "checkpoint/integrity/file_hash.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <thread>

#include "base/error.h"
#include "base/fingerprint.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/workers.h"
#include "checkpoint/hub/hub_cache.h"
#include "checkpoint/hub/hub_settings.h"

namespace lockstep {
namespace {

// A file's hash is the SHA-256 of those of its pieces, so that one large file is shared among the cores.
constexpr size_t kHashedPieceBytes = size_t{1} << 20;

struct HashedStretch {
  MappedFiles::File* file = nullptr;
  std::span<const std::byte> bytes;
  std::string digests;
};

void hash_stretch(HashedStretch& stretch) {
  std::string piece;
  for (std::span<const std::byte> rest = stretch.bytes; !rest.empty(); rest = rest.subspan(piece.size())) {
    piece.resize(std::min(kHashedPieceBytes, rest.size()));
    copy_mapped(rest.first(piece.size()), reinterpret_cast<std::byte*>(piece.data()));
    stretch.digests += sha256_hex(piece);
  }
}

std::map<const MappedFiles::File*, std::string> read_and_hash(std::span<MappedFiles::File* const> files) {
  constexpr size_t kStretchBytes = 32 * kHashedPieceBytes;
  constexpr size_t kNoticeableBytes = size_t{4} << 30;
  std::vector<HashedStretch> stretches;
  size_t total_bytes = 0;
  for (MappedFiles::File* file : files) {
    for (size_t at = 0; at < file->size_bytes; at += kStretchBytes) {
      stretches.push_back({file, {file->data + at, std::min(kStretchBytes, file->size_bytes - at)}});
    }
    total_bytes += file->size_bytes;
  }
  if (total_bytes >= kNoticeableBytes)
    log_info("Hashing {} of weights, once for these files", format_bytes(total_bytes));
  ProgressBar progress("Hashing weights", total_bytes);
  std::mutex showing;
  size_t done_bytes = 0;
  for_each_on_all_cores(stretches.size(), [&](size_t index) {
    hash_stretch(stretches[index]);
    const std::lock_guard lock(showing);
    progress.show(done_bytes += stretches[index].bytes.size());
  });
  std::map<const MappedFiles::File*, std::string> hashes;
  for (const HashedStretch& stretch : stretches) hashes[stretch.file] += stretch.digests;
  for (auto& [file, hash] : hashes) hash = sha256_hex(hash);
  return hashes;
}

// After this, any write moves the file's stamp. Two writes in one tick of the file system's clock get the same time,
// and a page that is written through a mapping moves the time only if it was clean.
void settle_stamp(const MappedFiles::File& file) {
  using std::chrono::milliseconds;
  const bool counts_whole_seconds = file.stamp.changed_ns % 1'000'000'000 == 0;
  std::this_thread::sleep_until(file.opened_at + milliseconds(counts_whole_seconds ? 2000 : 20));
  fdatasync(file.descriptor);
}

// One record for each path, which holds for one state of the file there.
class KeptHash {
 public:
  explicit KeptHash(const MappedFiles::File& file) {
    std::error_code ignored;
    const std::string path = std::filesystem::weakly_canonical(file.path, ignored);
    record_ = hub_home() / "assets" / "lockstep" / "hashes" / sha256_hex(path);
    const FileStamp& stamp = file.stamp;
    state_ = sha256_hex(fmt::format("{} {} {} {} {}", stamp.inode, stamp.size_bytes, stamp.modified_ns,
                                    stamp.changed_ns, samples_of(file)));
  }

  // Empty if there is none.
  [[nodiscard]] std::string read() const {
    std::string state;
    std::string hash;
    std::ifstream(record_) >> state >> hash;
    return state == state_ && is_hexadecimal(hash, kSha256Digits) ? hash : "";
  }

  // Another process sees the old record or the new one. False if it cannot be written.
  [[nodiscard]] bool write(const std::string& hash) const {
    std::error_code error;
    std::filesystem::create_directories(record_.parent_path(), error);
    std::string temporary = record_.string() + ".XXXXXX";
    const int descriptor = mkstemp(temporary.data());
    if (descriptor < 0) return false;
    const std::string line = fmt::format("{} {}\n", state_, hash);
    const bool is_whole = ::write(descriptor, line.data(), line.size()) == std::ssize(line);
    fchmod(descriptor, 0644);
    close(descriptor);
    if (is_whole) std::filesystem::rename(temporary, record_, error);
    return !std::filesystem::remove(temporary, error);
  }

  [[nodiscard]] std::string folder() const { return record_.parent_path(); }

 private:
  // In read-only images, such as SquashFS, the inodes and times are whatever their maker chose.
  static std::string samples_of(const MappedFiles::File& file) {
    constexpr size_t kSamples = 4;
    const size_t length = std::min<size_t>(1024, file.size_bytes);
    std::string samples(kSamples * length, 0);
    for (size_t i = 0; i < kSamples; ++i) {
      copy_mapped({file.data + (file.size_bytes - length) / kSamples * (i + 1), length},
                  reinterpret_cast<std::byte*>(samples.data()) + i * length);
    }
    return samples;
  }

  std::filesystem::path record_;
  std::string state_;
};

void hash_and_keep(std::span<MappedFiles::File* const> files) {
  for (const MappedFiles::File* file : files) settle_stamp(*file);
  const auto hashes = read_and_hash(files);
  std::string unwritable;
  for (MappedFiles::File* file : files) {
    const KeptHash kept(*file);
    expect_unchanged(*file);
    file->hash = hashes.at(file);
    if (!kept.write(file->hash)) unwritable = kept.folder();
  }
  if (unwritable.empty()) return;
  log_info("Cannot write to {}, so each start will hash the weights again. HF_HOME moves it", unwritable);
}

// Its times and size are the same, and only its status has changed. That is also how a write looks whose time was set
// back afterwards, so the bytes decide.
bool holds_the_same_bytes(MappedFiles::File& file, const FileStamp& now) {
  if (now.links == 0) return true;  // nothing can open it any more
  return !file.hash.empty() && read_and_hash(std::array{&file}).at(&file) == file.hash;
}

}  // namespace

std::vector<MappedFiles::File*> files_behind(std::span<const Mapping> mappings) {
  std::vector<MappedFiles::File*> files;
  for (const Mapping& mapping : mappings) {
    if (MappedFiles::File* file = MappedFiles::all().holding(mapping.data.get())) files.push_back(file);
  }
  return files;
}

std::string hash_files(std::span<MappedFiles::File* const> files) {
  constexpr size_t kMostSeekers = 16;
  Workers(static_cast<int>(std::min(files.size(), kMostSeekers))).for_each(files.size(), 1, [&](size_t index) {
    if (files[index]->hash.empty()) files[index]->hash = KeptHash(*files[index]).read();
  });
  std::vector<MappedFiles::File*> unknown;
  for (MappedFiles::File* file : files) {
    expect_unchanged(*file);
    if (file->hash.empty()) unknown.push_back(file);
  }
  if (!unknown.empty()) hash_and_keep(unknown);
  std::string hashes;
  for (const MappedFiles::File* file : files) hashes += file->hash;
  return sha256_hex(hashes);
}

void expect_unchanged(MappedFiles::File& file) {
  const FileStamp now = stamp_of(file.descriptor);
  if (!file.has_faulted && now == file.stamp) return;
  if (now.size_bytes < 0 || (file.has_faulted && now == file.stamp)) fail("{} can no longer be read", file.path);
  const bool was_written =
      file.has_faulted || now.size_bytes != file.stamp.size_bytes || now.modified_ns != file.stamp.modified_ns;
  if (was_written || !holds_the_same_bytes(file, now)) {
    fail("{} was changed while it was in use: start again, and replace files by renaming new ones over them",
         file.path);
  }
  file.stamp = now;
}

}  // namespace lockstep
