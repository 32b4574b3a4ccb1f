#include "server/batch/batch_run.h"

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "server/api/dialect.h"
#include "server/routes.h"

namespace lockstep {
namespace {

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

// The text of its record.
std::string answer_line(Service& service, const BatchLine& line, const Bell& stop) {
  RecordResponder responder(stop);
  Json error;
  if (line.problem.empty()) {
    answer(service, line.request(), responder);
    // No fault of the line's: it stays open for the next run.
    if (const std::string fatal = service.engine.stats().fatal_error; !fatal.empty()) throw Error(fatal);
  } else if (!line.is_text) {
    responder.respond(400, kJsonType, openai_error(ApiError(400, line.problem)).text());
  }
  if (responder.status == 0) {
    error = record_error(line.number, "invalid_line", line.problem);
  } else if (responder.status != 200) {
    const JsonDocument document(responder.body);
    const Field details = Field(document)["error"];
    error = record_error(line.number, details["code"].otherwise(details["type"]).text(), details["message"].text());
  }
  const Json response = Json::object(
      {{"status_code", responder.status}, {"request_id", line.id}, {"body", Json::verbatim(responder.body)}});
  Json record = Json::object({{"id", line.id},
                              {"custom_id", Json::text_or_null(line.custom_id)},
                              {"response", responder.status == 0 ? Json() : response},
                              {"error", error}});
  if (responder.status == 200) {
    record.set("lockstep", Json::object({{"request_sha256", line.digest}, {"settings", batch_settings(service)}}));
  }
  return record.text();
}

std::string other_than_input(const std::string& output_path, const std::string& input_path) {
  std::error_code ignored;
  if (std::filesystem::equivalent(input_path == "-" ? "/dev/stdin" : input_path,
                                  output_path == "-" ? "/dev/stdout" : output_path, ignored)) {
    fail("{} is both input and output", input_path == "-" ? output_path : input_path);
  }
  return output_path;
}

}  // namespace

BatchRun::BatchRun(const std::string& input_path, const std::string& output_path, bool redo)
    : redo_(redo),
      lines_(read_batch_lines(input_path)),
      output_(other_than_input(output_path, input_path)),
      errors_(lines_.size()),
      counts_{.lines = lines_.size()} {
  match_records();
  compare_requests(replies_);
  check_stale();
}

// A custom_id keeps its last reply, or failing that its last error.
void BatchRun::match_records() {
  std::unordered_map<std::string_view, size_t> by_id;
  std::unordered_map<std::string_view, size_t> by_custom_id;
  for (size_t line = 0; line < lines_.size(); ++line) {
    by_id.emplace(lines_[line].id, line);
    if (!lines_[line].custom_id.empty()) by_custom_id.emplace(lines_[line].custom_id, line);
  }
  std::unordered_map<std::string_view, BatchRecord*> kept;
  for (BatchRecord& record : output_.records()) {
    BatchRecord*& last = kept[record.custom_id.empty() ? record.id : record.custom_id];
    if (last != nullptr && record.failed && !last->failed) {
      record.dropped = true;
    } else if (BatchRecord* before = std::exchange(last, &record)) {
      before->dropped = true;
    }
  }
  for (BatchRecord& record : output_.records()) {
    if (record.dropped) continue;
    const auto& index = record.custom_id.empty() ? by_id : by_custom_id;
    const auto found = index.find(record.custom_id.empty() ? record.id : record.custom_id);
    if (!record.failed) {
      replies_.push_back({&record, found == index.end() ? nullptr : &lines_[found->second]});
    } else if (found != index.end()) {
      errors_[found->second] = &record;
    } else {
      record.dropped = record.custom_id.empty();  // it names only a line that is no longer there
    }
  }
}

void BatchRun::check_stale() const {
  const auto is_stale = [](const EarlierReply& reply) { return !reply.difference.empty(); };
  const auto is_lost = [&](const EarlierReply& reply) { return is_stale(reply) && reply.line == nullptr; };
  if (const auto lost = std::ranges::find_if(replies_, is_lost); lost != replies_.end()) {
    fail("{} would mix two runs: for custom_id {}, {}. The input has no line to make it again, so name another output",
         output_.name(), Json(lost->record->custom_id).text(), lost->difference);
  }
  const auto first = std::ranges::find_if(replies_, is_stale);
  if (redo_ || first == replies_.end()) return;
  fail(
      "{} holds stale replies, {} in all: for custom_id {} on line {}, {}. Add --redo to replace them, or name another "
      "output",
      output_.name(), std::ranges::count_if(replies_, is_stale), Json(first->record->custom_id).text(),
      first->line->number, first->difference);
}

std::vector<size_t> BatchRun::settle_replies(Service& service, const Bell& stop) {
  compare_settings(replies_, service,
                   [&](const BatchLine& line) { return BatchRecord(answer_line(service, line, stop)); });
  check_stale();
  std::vector<bool> served(lines_.size());
  for (const EarlierReply& reply : replies_) {
    if (reply.line == nullptr) continue;
    reply.record->dropped = !reply.difference.empty() || lacked_context(*reply.record, service);
    served[static_cast<size_t>(reply.line - lines_.data())] = !reply.record->dropped;
  }
  output_.compact();
  std::vector<size_t> open;
  for (size_t line = 0; line < lines_.size(); ++line) {
    if (!served[line]) open.push_back(line);
  }
  counts_.earlier = lines_.size() - open.size();
  return open;
}

// A line that fails as it did before keeps its record, so a run that changes nothing leaves the file as it was.
void BatchRun::keep(size_t line, const std::string& text, BatchRecord record) {
  const bool failed = record.failed;
  BatchRecord* before = errors_[line];
  if (before == nullptr || before->error_digest != record.error_digest) {
    output_.append(text, std::move(record));
    if (before != nullptr) before->dropped = true;
  }
  ++counts_.answered;
  if (failed) ++counts_.failed;
}

void BatchRun::run(Service& service, int workers, const Bell& stop,
                   const std::function<void(const BatchCounts&)>& on_record) {
  std::vector<size_t> open;
  try {
    open = settle_replies(service, stop);
  } catch (const ClientGone&) {
    return;
  }
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  std::string failure;
  const auto work = [&] {
    std::unique_lock lock(mutex, std::defer_lock);
    try {
      for (size_t i = next++; i < open.size() && !stop.wait(std::chrono::milliseconds(0)); i = next++) {
        const std::string text = answer_line(service, lines_[open[i]], stop);
        BatchRecord record(text);
        lock.lock();
        if (!failure.empty()) return;  // nothing may follow a record that was written in part
        keep(open[i], text, std::move(record));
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
    std::vector<std::jthread> threads(std::min(open.size(), static_cast<size_t>(workers)));
    for (std::jthread& thread : threads) thread = std::jthread(work);
  }
  if (!failure.empty()) throw Error(failure);
  output_.compact();
}

}  // namespace lockstep
