#include "media/ffmpeg.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <sstream>

#include "base/error.h"

namespace lockstep {
namespace {

constexpr std::chrono::seconds kMostFfmpegTime(120);
constexpr int kNotFoundStatus = 127;

// The shell only sets the limits: 4 GiB of addresses, and 1 GiB for the copy in which ffmpeg seeks. Frames may be 8K.
constexpr const char* kFfmpegLine =
    "ulimit -v 4194304; ulimit -f 2097152; ulimit -c 0; exec ffmpeg -nostdin -v repeat+error -threads 4 "
    "-filter_threads 1 "
    "-protocol_whitelist cache,pipe -format_whitelist mov,matroska,avi,mpegts,mpeg,flv,ogg,gif -max_pixels 40000000 "
    "-read_ahead_limit -1 -i cache:pipe:0 -map 0:V:0 -threads 1 \"$@\" pipe:1";

Descriptor file_in_memory(std::string_view bytes) {
  Descriptor file(memfd_create("video", MFD_CLOEXEC));
  if (pwrite(file.get(), bytes.data(), bytes.size(), 0) != std::ssize(bytes)) fail("there is no memory for it");
  return file;
}

}  // namespace

Ffmpeg::Ffmpeg(std::string_view file, const std::vector<std::string>& output, std::function<void()> check)
    : check_(std::move(check)),
      deadline_(std::chrono::steady_clock::now() + kMostFfmpegTime),
      complaints_(file_in_memory("")),
      block_(1 << 16, '\0') {
  const Descriptor input = file_in_memory(file);
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail("ffmpeg cannot be started");
  output_ = Descriptor(ends[0]);
  const Descriptor written(ends[1]);

  std::vector<std::string> words = {"sh", "-c", kFfmpegLine, "sh"};
  words.insert(words.end(), output.begin(), output.end());
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  // Its environment holds no key. Each arena of the allocator would count against its addresses.
  const char* folders = std::getenv("PATH");  // NOLINT(concurrency-mt-unsafe): nothing sets it
  std::string path = fmt::format("PATH={}", folders != nullptr ? folders : "/usr/bin");
  std::string arenas = "MALLOC_ARENA_MAX=1";
  const std::array<char*, 3> variables = {path.data(), arenas.data(), nullptr};

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, written.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, complaints_.get(), STDERR_FILENO);
  posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);
  const int error = posix_spawn(&id_, "/bin/sh", &actions, nullptr, arguments.data(), variables.data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail("ffmpeg cannot be started");
}

Ffmpeg::~Ffmpeg() {
  if (id_ > 0 && kill(id_, SIGKILL) == 0) waitpid(id_, nullptr, 0);
}

bool Ffmpeg::refill() {
  pollfd watched{.fd = output_.get(), .events = POLLIN};
  for (bool is_ready = false; !is_ready; is_ready = poll(&watched, 1, 100) > 0) {
    check_();
    if (std::chrono::steady_clock::now() > deadline_)
      fail("ffmpeg took more than {} s over it", kMostFfmpegTime.count());
  }
  unread_ = {block_.data(),
             static_cast<size_t>(std::max<ssize_t>(::read(watched.fd, block_.data(), block_.size()), 0))};
  if (!unread_.empty() || id_ == 0) return !unread_.empty();
  int status = 0;
  waitpid(std::exchange(id_, 0), &status, 0);
  if (WIFEXITED(status) && WEXITSTATUS(status) == kNotFoundStatus)
    fail("the server lacks ffmpeg: install the package ffmpeg, or send a list of frames");
  if (status == 0) return false;
  expect_silence();
  fail("ffmpeg failed on it");
}

bool Ffmpeg::read_line(std::string& line) {
  line.clear();
  for (uint8_t byte = 0; read({&byte, 1}); line += static_cast<char>(byte)) {
    if (byte == '\n') return true;
  }
  return false;
}

bool Ffmpeg::read(std::span<uint8_t> bytes) {
  while (!bytes.empty() && (!unread_.empty() || refill())) {
    const size_t count = unread_.copy(reinterpret_cast<char*>(bytes.data()), bytes.size());
    unread_.remove_prefix(count);
    bytes = bytes.subspan(count);
  }
  return bytes.empty();
}

// A line starts with the addresses of ffmpeg's own objects, in brackets. It always says that a pipe cannot seek.
void Ffmpeg::expect_silence() const {
  std::string text(1 << 20, '\0');
  text.resize(std::max<ssize_t>(pread(complaints_.get(), text.data(), text.size(), 0), 0));
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (line.find("failed to seekback") != std::string::npos) continue;
    std::erase_if(line, [](unsigned char byte) { return byte < ' ' || byte > '~'; });
    const size_t bracket = line.rfind("] ");
    fail("it is damaged, or no video that ffmpeg may read: '{}'",
         line.substr(bracket == std::string::npos ? 0 : bracket + 2, 200));
  }
}

}  // namespace lockstep
