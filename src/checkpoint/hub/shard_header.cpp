#include "checkpoint/hub/shard_header.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/progress.h"
#include "checkpoint/gguf/catalog.h"
#include "checkpoint/gguf/container.h"
#include "checkpoint/hub/retries.h"

namespace lockstep {
namespace {

// Brings `prefix` up to the file's first `end` bytes, or to all of a shorter file. Returns the file's size.
uint64_t extend_prefix(HttpClient& client, const RemoteFile& file, uint64_t end, std::string& prefix) {
  for (int failures = 1;; ++failures) {
    const auto take = [&](uint64_t offset, std::string_view bytes) {
      if (offset > prefix.size()) return false;
      prefix += bytes.substr(std::min<size_t>(prefix.size() - offset, bytes.size()), end - prefix.size());
      return offset + bytes.size() <= end;  // a server may send the whole file
    };
    const HttpReply reply = client.get(file.url, {prefix.size(), end}, take);
    const std::optional<uint64_t> size_bytes = file.size_bytes ? file.size_bytes : reply.file_bytes();
    if (size_bytes && prefix.size() >= std::min(end, *size_bytes)) return *size_bytes;
    if (!size_bytes && prefix.size() == end) fail("the hub does not say how large {} is", file.name);
    if (!wait_to_retry(reply, failures)) fail("cannot read the header of {}: {}", file.name, reply.problem());
  }
}

// Memory that cannot be written is not counted against the machine's.
Mapping with_zeros_after(const std::string& prefix, const RemoteFile& file, size_t size_bytes) {
  if (size_bytes == 0) return {};
  void* address = mmap(nullptr, size_bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) fail("cannot map {}, for which the hub announces {}", file.name, format_bytes(size_bytes));
  Mapping memory{{static_cast<std::byte*>(address), [size_bytes](std::byte* data) { munmap(data, size_bytes); }},
                 size_bytes};
  const size_t known_bytes = std::min(prefix.size(), size_bytes);
  if (mprotect(address, known_bytes, PROT_READ | PROT_WRITE) != 0) fail("{}: out of memory", file.name);
  std::memcpy(address, prefix.data(), known_bytes);
  return memory;
}

// Nothing in it says how long its header is.
Mapping fetch_gguf_header(HttpClient& client, const RemoteFile& file) {
  std::string prefix;
  for (uint64_t end = uint64_t{256} << 10;; end *= 4) {
    const uint64_t size_bytes = extend_prefix(client, file, end, prefix);
    if (end >= size_bytes || !is_part_of_gguf_header(prefix)) return with_zeros_after(prefix, file, size_bytes);
  }
}

}  // namespace

Mapping fetch_shard_header(HttpClient& client, const RemoteFile& file) {
  if (is_gguf_name(file.name)) return fetch_gguf_header(client, file);
  constexpr uint64_t kMostFetchedBytes = 100'000'000;  // the format's limit on a header
  uint64_t header_bytes = 0;
  std::string prefix;
  const uint64_t size_bytes = extend_prefix(client, file, sizeof header_bytes, prefix);
  std::memcpy(&header_bytes, prefix.data(), prefix.size());
  if (header_bytes > 0 && header_bytes <= kMostFetchedBytes && sizeof header_bytes + header_bytes <= size_bytes) {
    extend_prefix(client, file, sizeof header_bytes + header_bytes, prefix);
  }
  return with_zeros_after(prefix, file, size_bytes);
}

}  // namespace lockstep
