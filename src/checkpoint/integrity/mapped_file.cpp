#include "checkpoint/integrity/mapped_file.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <string_view>

namespace lockstep {
namespace {

struct sigaction earlier_bus_action;

int64_t nanoseconds_of(const timespec& time) {
  return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000U + time.tv_nsec);
}

[[noreturn]] void exit_for(const MappedFiles::File& file) {
  // Several readers may fault at once, and one line is enough.
  static std::atomic<bool> is_ending = false;
  while (is_ending.exchange(true)) pause();
  for (const std::string_view part :
       {std::string_view("error: "), std::string_view(file.path),
        std::string_view(" was cut off, or its disk failed, while it was being read\n")}) {
    if (write(STDERR_FILENO, part.data(), part.size()) < 0) break;
  }
  _exit(1);
}

// The signal comes from a read of mapped bytes, which no thread makes while it holds the list's lock.
void on_bus_error(int signal, siginfo_t* info, void* /*context*/) {
  const bool is_fault = info->si_code > 0;
  MappedFiles::File* file = is_fault ? MappedFiles::all().holding(static_cast<std::byte*>(info->si_addr)) : nullptr;
  if (file == nullptr) {
    sigaction(signal, &earlier_bus_action, nullptr);
    if (!is_fault) static_cast<void>(raise(signal));
    return;
  }
  file->has_faulted = true;
  constexpr int kZeros = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  if (!file->is_watched ||
      mmap(const_cast<std::byte*>(file->data), file->size_bytes, PROT_READ, kZeros, -1, 0) == MAP_FAILED) {
    exit_for(*file);
  }
}

}  // namespace

FileStamp stamp_of(int descriptor) {
  struct stat status {};
  if (fstat(descriptor, &status) != 0) return {};
  return {status.st_ino, status.st_nlink, status.st_size, nanoseconds_of(status.st_mtim),
          nanoseconds_of(status.st_ctim)};
}

MappedFiles::MappedFiles() {
  struct sigaction action {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, &earlier_bus_action);
}

MappedFiles& MappedFiles::all() {
  static auto* const files = new MappedFiles;
  return *files;
}

void MappedFiles::add(const std::byte* data, int descriptor, const FileStamp& stamp, std::string path) {
  const std::lock_guard lock(mutex_);
  File& file = files_[data];
  file.data = data;
  file.size_bytes = stamp.size_bytes;
  file.descriptor = descriptor;
  file.path = std::move(path);
  file.stamp = stamp;
}

void MappedFiles::close_file(const std::byte* data) {
  const std::lock_guard lock(mutex_);
  close(files_.extract(data).mapped().descriptor);
}

MappedFiles::File* MappedFiles::holding(const std::byte* at) {
  const std::lock_guard lock(mutex_);
  const auto after = files_.upper_bound(at);
  if (after == files_.begin()) return nullptr;
  File& file = std::prev(after)->second;
  return std::less()(at, file.data + file.size_bytes) ? &file : nullptr;
}

}  // namespace lockstep
