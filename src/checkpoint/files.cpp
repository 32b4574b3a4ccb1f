#include "checkpoint/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <system_error>

#include "base/error.h"
#include "base/progress.h"
#include "base/text_file.h"
#include "checkpoint/integrity/mapped_file.h"

namespace lockstep {
namespace {

int open_to_read(const std::filesystem::path& path) {
  // Without O_NONBLOCK, a pipe in the file's place would hang us.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) fail("cannot open {}: {}", path.string(), std::generic_category().message(errno));
  return descriptor;
}

Mapping own_mapping(void* address, size_t size_bytes) {
  return {{static_cast<std::byte*>(address), [size_bytes](std::byte* data) { munmap(data, size_bytes); }}, size_bytes};
}

// The file stays open, for `copy_mapped`.
Mapping own_file(void* address, int descriptor, const FileStamp& stamp, const std::filesystem::path& path) {
  MappedFiles::all().add(static_cast<std::byte*>(address), descriptor, stamp, path.string());
  const auto size_bytes = static_cast<size_t>(stamp.size_bytes);
  const auto release = [size_bytes](std::byte* data) {
    MappedFiles::all().close_file(data);
    munmap(data, size_bytes);
  };
  return {{static_cast<std::byte*>(address), release}, size_bytes};
}

void advise_kernel(std::span<const std::byte> bytes, int advice) {
  static const auto page_bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t lead = reinterpret_cast<uintptr_t>(bytes.data()) % page_bytes;
  if (!bytes.empty()) madvise(const_cast<std::byte*>(bytes.data() - lead), lead + bytes.size(), advice);
}

}  // namespace

Mapping map_file(const std::filesystem::path& path) {
  const int descriptor = open_to_read(path);
  struct stat status {};
  const bool regular = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
  const FileStamp stamp = stamp_of(descriptor);
  const auto size_bytes = static_cast<size_t>(stamp.size_bytes);
  void* address = regular && size_bytes > 0 ? mmap(nullptr, size_bytes, PROT_READ, MAP_SHARED, descriptor, 0) : nullptr;
  const int reason = errno;
  if (address == nullptr || address == MAP_FAILED) close(descriptor);
  if (!regular) fail("cannot read {}: it is not a regular file", path.string());
  if (address == MAP_FAILED) fail("cannot map {}: {}", path.string(), std::generic_category().message(reason));
  if (size_bytes == 0) return {};
  Mapping file = own_file(address, descriptor, stamp, path);
  if (file.text().starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder", path.string());
  }
  return file;
}

Mapping map_memory(size_t size_bytes) {
  if (size_bytes == 0) return {};
  void* address = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) fail("cannot allocate {} of host memory", format_bytes(size_bytes));
  madvise(address, size_bytes, MADV_HUGEPAGE);
  return own_mapping(address, size_bytes);
}

void copy_mapped(std::span<const std::byte> bytes, std::byte* out) {
  if (bytes.empty()) return;
  const MappedFiles::File* file = MappedFiles::all().holding(bytes.data());
  if (file == nullptr) {
    std::memcpy(out, bytes.data(), bytes.size());
    return;
  }
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = pread(file->descriptor, out + done, bytes.size() - done, bytes.data() + done - file->data);
    if (count == 0) fail("{} was cut off while it was being read", file->path);
    if (count < 0 && errno != EINTR) fail("cannot read {}: {}", file->path, std::generic_category().message(errno));
    done += std::max<ssize_t>(count, 0);
  }
}

std::string read_text(const std::filesystem::path& path) {
  return std::string(checked_text(map_file(path).text(), path.string()));
}

std::optional<std::string> read_text_if_present(const std::filesystem::path& path) {
  // A broken link is a damaged file, not an absent one.
  std::error_code ignored;
  if (!std::filesystem::exists(std::filesystem::symlink_status(path, ignored))) return std::nullopt;
  return read_text(path);
}

std::string environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? "" : value;
}

std::string_view trim_space(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

bool stays_inside(std::string_view relative_path) {
  const std::filesystem::path path(relative_path);
  return !path.empty() && path.is_relative() &&
         std::ranges::none_of(relative_path, [](unsigned char letter) { return letter < ' '; }) &&
         std::ranges::none_of(path, [](const std::filesystem::path& part) { return part == ".."; });
}

void drop_from_cache(const std::filesystem::path& path) {
  const int descriptor = open_to_read(path);
  posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
  close(descriptor);
}

void drop_mapped_from_cache(std::span<const std::byte> bytes) {
  const MappedFiles::File* file = MappedFiles::all().holding(bytes.data());
  if (file == nullptr || bytes.empty()) return;
  advise_kernel(bytes, MADV_DONTNEED);
  posix_fadvise(file->descriptor, bytes.data() - file->data, std::ssize(bytes), POSIX_FADV_DONTNEED);
}

std::span<const std::byte> mapped_file_around(const std::byte* at) {
  const MappedFiles::File* file = MappedFiles::all().holding(at);
  return file == nullptr ? std::span<const std::byte>() : std::span(file->data, file->size_bytes);
}

void start_reading(std::span<const std::byte> bytes) { advise_kernel(bytes, MADV_WILLNEED); }
void expect_random_reads(std::span<const std::byte> bytes) { advise_kernel(bytes, MADV_RANDOM); }

}  // namespace lockstep
