#include "checkpoint/hub/download.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"
#include "checkpoint/hub/hub_cache.h"
#include "checkpoint/hub/retries.h"

namespace lockstep {
namespace {

class WritableFile {
 public:
  explicit WritableFile(std::filesystem::path path) : path_(std::move(path)) {
    std::filesystem::create_directories(path_.parent_path());
    descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor_ < 0) refuse(errno);
  }
  WritableFile(const WritableFile&) = delete;
  WritableFile& operator=(const WritableFile&) = delete;
  ~WritableFile() { close(descriptor_); }

  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] uint64_t size_bytes() const { return static_cast<uint64_t>(lseek(descriptor_, 0, SEEK_END)); }

  // Returns an errno, or 0.
  [[nodiscard]] int write(uint64_t offset, std::string_view bytes) const {
    for (size_t done = 0; done < bytes.size();) {
      const ssize_t written =
          pwrite(descriptor_, bytes.data() + done, bytes.size() - done, static_cast<off_t>(offset + done));
      if (written < 0) return errno;
      done += static_cast<size_t>(written);
    }
    return 0;
  }

  [[noreturn]] void refuse(int reason) const {
    fail("cannot write {}: {}", path_.string(), std::generic_category().message(reason));
  }

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
};

// A hash of another form is only a name, and cannot be checked.
bool matches_hash(const WritableFile& file, const std::string& hash) {
  const bool is_git = is_hexadecimal(hash, kSha1Digits);
  if (!is_git && !is_hexadecimal(hash, kSha256Digits)) return true;
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  if (!context || EVP_DigestInit(context.get(), is_git ? EVP_sha1() : EVP_sha256()) != 1)
    fail("cannot start OpenSSL's hash");
  const std::string git_header = fmt::format("blob {}", file.size_bytes());
  if (is_git) EVP_DigestUpdate(context.get(), git_header.c_str(), git_header.size() + 1);
  std::vector<char> piece(size_t{1} << 20);
  ssize_t count = 0;
  for (off_t offset = 0; (count = pread(file.descriptor(), piece.data(), piece.size(), offset)) > 0; offset += count) {
    EVP_DigestUpdate(context.get(), piece.data(), static_cast<size_t>(count));
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  EVP_DigestFinal(context.get(), digest.data(), nullptr);
  std::string found;
  for (size_t i = 0; i < hash.size() / 2; ++i) found += fmt::format("{:02x}", digest.at(i));
  return found == hash;
}

// Any progress forgives earlier failures, so a long download survives any number of broken connections.
void fetch_rest(HttpClient& client, const RemoteFile& file, const WritableFile& partial) {
  ProgressBar progress(std::filesystem::path(file.name).filename(), file.size_bytes.value_or(0));
  for (int failures = 0; partial.size_bytes() != file.size_bytes;) {
    const uint64_t start = partial.size_bytes();
    int write_error = 0;
    bool overruns = false;
    const HttpReply reply = client.get(file.url, {start}, [&](uint64_t offset, std::string_view bytes) {
      overruns = offset + bytes.size() > file.size_bytes.value_or(UINT64_MAX);
      if (!overruns) write_error = partial.write(offset, bytes);
      progress.show(offset + bytes.size());
      return !overruns && write_error == 0;
    });
    if (write_error != 0) partial.refuse(write_error);
    if (overruns)
      fail("cannot download {}: the hub sends more than the {} bytes that it announced", file.name, *file.size_bytes);
    const bool ended = reply.failure.empty() && (reply.status / 100 == 2 || reply.status == 416);
    if (ended || partial.size_bytes() == file.size_bytes) return;
    failures = partial.size_bytes() > start ? 1 : failures + 1;
    if (!wait_to_retry(reply, failures)) fail("cannot download {}: {}", file.name, reply.problem());
  }
}

}  // namespace

std::filesystem::path partial_path(const std::filesystem::path& blob) { return blob.string() + ".incomplete"; }

void download_file(HttpClient& client, const RemoteFile& file, const std::filesystem::path& blob,
                   const std::filesystem::path& lock_file) {
  const WritableFile lock(lock_file);
  if (flock(lock.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    log_info("Waiting for another process to download {}", file.name);
    flock(lock.descriptor(), LOCK_EX);
  }
  if (std::filesystem::exists(blob)) return;
  const WritableFile partial(partial_path(blob));
  // An earlier part may itself be the damage, so a mismatch gets one more try from the start.
  for (int attempt = 0; attempt < 2; ++attempt) {
    if (partial.size_bytes() <= file.size_bytes.value_or(UINT64_MAX)) fetch_rest(client, file, partial);
    if (partial.size_bytes() == file.size_bytes.value_or(partial.size_bytes()) && matches_hash(partial, file.hash)) {
      if (fsync(partial.descriptor()) != 0) partial.refuse(errno);
      std::filesystem::rename(partial_path(blob), blob);
      return;
    }
    if (ftruncate(partial.descriptor(), 0) != 0) partial.refuse(errno);
  }
  std::filesystem::remove(partial_path(blob));
  fail("cannot download {}: what arrives does not match its hash {}", file.name, file.hash);
}

}  // namespace lockstep
