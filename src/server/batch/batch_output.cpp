#include "server/batch/batch_output.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <system_error>

#include "base/error.h"
#include "base/fingerprint.h"
#include "base/text_file.h"
#include "server/json/field.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

constexpr std::string_view kRecordStart = R"({"id":"batch_req_)";

[[noreturn]] void fail_on_file(std::string_view action, const std::string& path) {
  fail("cannot {} {}: {}", action, path, std::generic_category().message(errno));
}

void write_fully(const Descriptor& file, std::string_view text, const std::string& name) {
  while (!text.empty()) {
    const ssize_t written = write(file.get(), text.data(), text.size());
    if (written < 0 && errno != EINTR) fail_on_file("write", name);
    if (written > 0) text.remove_prefix(static_cast<size_t>(written));
  }
}

std::string_view record_text(std::string_view line) { return trim(without_byte_order_mark(line)); }

int64_t count_or_zero(const Field& field) { return field ? field.integer(0) : 0; }

// In whichever dialect it is.
void read_answer(const Field& body, BatchRecord& record) {
  if (!body.is_object() || !body["tensorfold"]) return;
  record.model = body["model"].any_text();
  record.fingerprint = body["system_fingerprint"].any_text();
  record.token_sha256 = body["tensorfold"]["token_sha256"].any_text();
  const Field usage = body["usage"];
  record.prompt_tokens = count_or_zero(usage["prompt_tokens"].otherwise(usage["input_tokens"])) +
                         count_or_zero(usage["cache_read_input_tokens"]);
  record.reply_tokens = count_or_zero(usage["completion_tokens"].otherwise(usage["output_tokens"]));
  const Field details = usage["completion_tokens_details"].otherwise(usage["output_tokens_details"]);
  record.reasoning_tokens = count_or_zero(details["reasoning_tokens"]);
  const std::vector<Field> choices = body["choices"].items();
  record.choices = std::max(static_cast<int>(choices.size()), 1);
  const auto at_limit = [](const Field& choice) { return choice["finish_reason"].any_text() == "length"; };
  record.cut = std::ranges::any_of(choices, at_limit) || body["stop_reason"].any_text() == "max_tokens" ||
               body["status"].any_text() == "incomplete";
}

}  // namespace

BatchRecord::BatchRecord(std::string_view text) {
  const JsonDocument document(text);
  const Field record(document);
  id = record.require_object()["id"].text();
  if (!id.starts_with("batch_req_")) record["id"].expected("that of a batch record");
  custom_id = record["custom_id"].any_text();
  failed = static_cast<bool>(record["error"]);
  if (failed) {
    error_digest = sha256_hex(text);
    return;
  }
  request_digest = record["lockstep"]["request_sha256"].any_text();
  if (const Field made_with = record["lockstep"]["settings"]) settings = made_with.require_object().json();
  read_answer(record["response"].require_object()["body"], *this);
}

BatchOutput::BatchOutput(const std::string& path)
    : name_(path == "-" ? "standard output" : path),
      file_(path == "-" ? fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0)
                        : open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
  if (file_.get() < 0) fail_on_file("write", name_);
  regular_ = path != "-" && std::filesystem::is_regular_file(path);
  if (!regular_) return;
  if (flock(file_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) fail("another batch is writing {}", name_);
  read_records();
}

void BatchOutput::read_records() {
  std::ifstream file(name_, std::ios::binary);
  if (!file) fail_on_file("read", name_);
  off_t whole_bytes = 0;
  size_t number = 0;
  for (std::string line; std::getline(file, line); whole_bytes = file.tellg()) {
    ++number;
    const std::string_view text = record_text(line);
    if (file.eof() && (text.starts_with(kRecordStart) || kRecordStart.starts_with(text)) && !is_json(text)) {
      // A kill came in the middle of this record.
      if (ftruncate(file_.get(), whole_bytes) != 0) fail_on_file("write", name_);
      return;
    }
    if (text.empty()) continue;
    try {
      lines_.push_back(&records_.emplace_back(text));
    } catch (const Error&) {
      fail("line {} of {} is not a batch record, so the file is left alone", number, name_);
    }
    if (file.eof()) write_fully(file_, "\n", name_);
  }
}

void BatchOutput::append(const std::string& text, BatchRecord record) {
  write_fully(file_, text + "\n", name_);
  records_.push_back(std::move(record));
  if (regular_) lines_.push_back(&records_.back());
}

void BatchOutput::compact() {
  if (std::ranges::none_of(lines_, &BatchRecord::dropped)) {
    fsync(file_.get());
    return;
  }
  const std::string target = std::filesystem::canonical(name_).string();
  std::string draft = target + ".XXXXXX";
  Descriptor fresh(mkostemp(draft.data(), O_APPEND | O_CLOEXEC));
  if (fresh.get() < 0) fail_on_file("write", draft);
  try {
    std::ifstream file(target, std::ios::binary);
    auto record = lines_.begin();
    for (std::string line; record != lines_.end() && std::getline(file, line);) {
      const std::string_view text = record_text(line);
      if (!text.empty() && !(*record++)->dropped) write_fully(fresh, std::string(text) + "\n", draft);
    }
    if (record != lines_.end()) fail("{} was changed by another program, so it is left alone", name_);
    struct stat status {};
    if (fstat(file_.get(), &status) == 0) fchmod(fresh.get(), status.st_mode);
    flock(fresh.get(), LOCK_EX | LOCK_NB);
    if (fsync(fresh.get()) != 0 || rename(draft.c_str(), target.c_str()) != 0) fail_on_file("replace", name_);
  } catch (const Error&) {
    unlink(draft.c_str());
    throw;
  }
  replaced_ = std::exchange(file_, std::move(fresh));
  std::erase_if(lines_, [](const BatchRecord* record) { return record->dropped; });
}

}  // namespace lockstep
