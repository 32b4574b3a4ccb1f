#include "server/batch_file.h"

#include <fcntl.h>
#include <sys/file.h>

#include <atomic>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <system_error>
#include <thread>
#include <unordered_map>
#include <unordered_set>

#include "base/byte_order_mark.h"
#include "base/fingerprint.h"
#include "server/api/api_error.h"
#include "server/json/field.h"
#include "server/json/json_writer.h"
#include "server/routes.h"

namespace lockstep {
namespace {

constexpr std::string_view kRecordStart = R"({"id":"batch_req_)";

[[noreturn]] void fail_on_file(std::string_view action, const std::string& path) {
  fail("cannot {} {}: {}", action, path, std::generic_category().message(errno));
}

// The first 63 bits of its SHA-256.
uint64_t seed_of_custom_id(const std::string& custom_id) {
  return std::stoull(sha256_hex(custom_id).substr(0, 16), nullptr, 16) >> 1;
}

// Throws an ApiError if the line is not a request. `custom_id` is set as soon as it is known.
HttpRequest read_batch_request(std::string_view line, std::string& custom_id) {
  const JsonDocument document(line);
  const Field fields(document);
  custom_id = fields.require_object()["custom_id"].text();
  if (custom_id.empty()) fields["custom_id"].expected("a string that is not empty");
  if (fields["method"].text_or("POST") != "POST") fields["method"].expected("POST");
  return {.method = "POST",
          .path = fields["url"].text(),
          .body = fields["body"].require_object().json(),
          .default_seed = seed_of_custom_id(custom_id)};
}

class RecordResponder final : public Responder {
 public:
  explicit RecordResponder(const Bell& stop) : stop_(stop) {}

  void respond(int status_code, std::string_view /*content_type*/, std::string_view text) override {
    status = status_code;
    body = text;
  }
  [[nodiscard]] bool can_stream() const override { return false; }
  void open_stream() override { throw ClientGone(); }
  void write(std::string_view /*text*/) override { throw ClientGone(); }

  void wait(const Bell& bell, std::chrono::milliseconds most) override {
    if (bell.wait_or_stop(stop_, most)) throw ClientGone();
  }

  int status = 0;
  std::string body;

 private:
  const Bell& stop_;
};

Json record_error(size_t line, std::string_view code, std::string_view message) {
  return Json::object({{"code", code}, {"message", valid_utf8(message)}, {"line", line}});
}

}  // namespace

BatchFile::BatchFile(const std::string& input_path, std::string output_path)
    : output_path_(std::move(output_path)), lines_(read_lines(input_path)) {
  std::error_code ignored;
  if (std::filesystem::equivalent(input_path, output_path_, ignored)) fail("{} is both input and output", input_path);
  output_ = Descriptor(open(output_path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (output_.get() < 0) fail_on_file("write", output_path_);
  counts_.lines = lines_.size();
  if (!std::filesystem::is_regular_file(output_path_)) return;
  if (flock(output_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail("another batch is writing {}", output_path_);
  }
  drop_answered();
}

std::vector<BatchFile::Line> BatchFile::read_lines(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::vector<Line> lines;
  std::unordered_map<std::string, size_t> first_uses;
  size_t number = 0;
  for (std::string text; std::getline(file, text);) {
    Line line{.number = ++number, .text = std::string(trim(without_byte_order_mark(text)))};
    if (line.text.empty()) continue;
    try {
      read_batch_request(line.text, line.custom_id);
      if (const auto [use, is_first] = first_uses.emplace(line.custom_id, number); !is_first) {
        line.problem = fmt::format("custom_id is already used on line {}", use->second);
      }
    } catch (const ApiError& error) {
      line.problem = error.what();
    }
    // A line that has been mended since it failed gets another id, and so another try.
    const std::string place = line.problem.empty() ? "" : std::to_string(number);
    line.id = "batch_req_" + sha256_hex(place + line.text).substr(0, 24);
    lines.push_back(std::move(line));
  }
  if (!file.eof()) fail_on_file("read", path);
  return lines;
}

void BatchFile::drop_answered() {
  std::ifstream file(output_path_, std::ios::binary);
  if (!file) fail_on_file("read", output_path_);
  std::unordered_set<std::string> record_ids;
  std::unordered_set<std::string> served;  // custom ids
  off_t whole_bytes = 0;
  size_t number = 0;
  for (std::string text; std::getline(file, text); whole_bytes = file.tellg()) {
    ++number;
    if (file.eof() && (text.starts_with(kRecordStart) || kRecordStart.starts_with(text))) {
      // A kill came in the middle of this record.
      if (ftruncate(output_.get(), whole_bytes) != 0) fail_on_file("write", output_path_);
      break;
    }
    if (trim(text).empty()) continue;
    if (!text.starts_with(kRecordStart) || !is_json(text)) {
      fail("line {} of {} is not a batch record, so the file is left alone", number, output_path_);
    }
    const JsonDocument document(text);
    const Field record(document);
    record_ids.insert(record["id"].text());
    if (!record["error"]) served.insert(record["custom_id"].any_text());
  }
  counts_.earlier = std::erase_if(lines_, [&](const Line& line) {
    return record_ids.contains(line.id) || (line.problem.empty() && served.contains(line.custom_id));
  });
}

BatchFile::Record BatchFile::answer_line(Service& service, const Line& line, const Bell& stop) {
  Json response;
  Json error = record_error(line.number, "invalid_line", line.problem);
  bool failed = true;
  if (line.problem.empty()) {
    std::string custom_id;
    const HttpRequest request = read_batch_request(line.text, custom_id);
    RecordResponder responder(stop);
    answer(service, request, responder);
    // No fault of the line's: it stays open for the next run.
    if (const std::string fatal = service.engine.stats().fatal_error; !fatal.empty()) throw Error(fatal);
    response = Json::object(
        {{"status_code", responder.status}, {"request_id", line.id}, {"body", Json::verbatim(responder.body)}});
    failed = responder.status != 200;
    error = Json();
    if (failed) {
      const JsonDocument document(responder.body);
      const Field details = Field(document)["error"];
      error = record_error(line.number, details["code"].otherwise(details["type"]).text(), details["message"].text());
    }
  }
  const Json record = Json::object(
      {{"id", line.id}, {"custom_id", Json::text_or_null(line.custom_id)}, {"response", response}, {"error", error}});
  return {record.text() + "\n", failed};
}

void BatchFile::append(const Record& record) {
  for (std::string_view rest = record.text; !rest.empty();) {
    const ssize_t written = write(output_.get(), rest.data(), rest.size());
    if (written < 0 && errno != EINTR) fail_on_file("write", output_path_);
    if (written > 0) rest.remove_prefix(static_cast<size_t>(written));
  }
  ++counts_.answered;
  if (record.failed) ++counts_.failed;
}

void BatchFile::run(Service& service, int workers, const Bell& stop,
                    const std::function<void(const BatchCounts&)>& on_record) {
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  std::string failure;
  const auto work = [&] {
    std::unique_lock lock(mutex, std::defer_lock);
    try {
      for (size_t i = next++; i < lines_.size(); i = next++) {
        const Record record = answer_line(service, lines_[i], stop);
        lock.lock();
        if (!failure.empty()) return;  // nothing may follow a record that was written in part
        append(record);
        on_record(counts_);
        lock.unlock();
      }
    } catch (const ClientGone&) {
      return;
    } catch (const std::exception& error) {
      if (!lock.owns_lock()) lock.lock();
      failure = error.what();
      stop.ring();
    }
  };
  {
    std::vector<std::jthread> threads(std::min(lines_.size(), static_cast<size_t>(workers)));
    for (std::jthread& thread : threads) thread = std::jthread(work);
  }
  if (!failure.empty()) throw Error(failure);
  fsync(output_.get());
}

}  // namespace lockstep
