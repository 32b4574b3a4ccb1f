#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/api/api_error.h"
#include "server/http/exchange.h"
#include "server/job.h"
#include "server/json/field.h"
#include "server/json/json_writer.h"
#include "server/service.h"

namespace lockstep {

// What a route is given.
struct Call {
  Service& service;
  const HttpRequest& request;
  Field body;
  std::string caller;  // stands for the request's API key; empty if none is asked for
  // For long work: throws ClientGone once the client has left, or an ApiError once the server may wait no longer.
  std::function<void()> check_client = [] {};
};

// One request in one API's words. Its constructor reads the job. Then either `whole` is called, or the functions that
// stream, which leave their events to be taken.
class Dialect {
 public:
  Dialect(const Dialect&) = delete;
  Dialect& operator=(const Dialect&) = delete;
  virtual ~Dialect() = default;

  [[nodiscard]] const Job& job() const { return job_; }
  [[nodiscard]] virtual Json whole(const std::vector<Choice>& choices) const = 0;

  // Whether this refusal of a streamed job is told in a stream, and not by its status.
  [[nodiscard]] virtual bool streams(const ApiError& /*refusal*/) const { return false; }
  virtual void open() {}
  virtual void beat() { events_ += ": keep-alive\n\n"; }
  // The choice has a lane, and its cached tokens are known.
  virtual void start(const Choice& /*choice*/) {}
  // These concern the choice's last part, which already holds `text`.
  virtual void open_part(const Choice& /*choice*/) {}
  virtual void extend_part(const Choice& choice, std::string_view text) = 0;
  virtual void close_part(const Choice& /*choice*/) {}
  // The choice has new tokens, and whatever text they gave has been told.
  virtual void end_round(const Choice& /*choice*/) {}
  virtual void finish(const Choice& /*choice*/) {}
  // One of these two comes last.
  virtual void close(const std::vector<Choice>& choices) = 0;
  virtual void abort(const ApiError& error) = 0;

  // A request that was kept across an update has the fingerprint of the weights that it ended under.
  void note_weights(const WeightsVersion& weights) {
    fingerprint_ = service_.fingerprint(weights, job_.settings.adapter.get());
  }
  std::string take_events() { return std::exchange(events_, {}); }

 protected:
  Dialect(const Service& service, Job job) : service_(service), job_(std::move(job)) { note_weights(*job_.weights); }

  [[nodiscard]] const Service& service() const { return service_; }
  [[nodiscard]] const std::string& fingerprint() const { return fingerprint_; }
  void send_data(std::string_view data) { events_.append("data: ").append(data).append("\n\n"); }
  // Under the name of its type. It comes from typed_json.
  void send_event(const Json& event);
  // Adds `tensorfold` and `speculative`, which say how a finished choice was made.
  void add_report(Json& object, const Choice& choice) const;

 private:
  const Service& service_;
  Job job_;
  std::string fingerprint_;
  std::string events_;
};

// Each throws an ApiError for a request that cannot be served.
std::unique_ptr<Dialect> read_chat_completion(const Call& call);
std::unique_ptr<Dialect> read_completion(const Call& call);
std::unique_ptr<Dialect> read_response(const Call& call);
std::unique_ptr<Dialect> read_anthropic_message(const Call& call);

// The prompt that a request of that dialect would read.
std::vector<Token> chat_completion_prompt(const Call& call);
std::vector<Token> response_prompt(const Call& call);
std::vector<Token> anthropic_prompt(const Call& call);

Json openai_error(const ApiError& error);
Json anthropic_error(const ApiError& error);

}  // namespace lockstep
