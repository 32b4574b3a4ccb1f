// `lockstep launch`: a coding agent, against a server that is running or is started for it.
#include <algorithm>
#include <filesystem>

#include "base/log.h"
#include "cli/chat/chat_endpoint.h"
#include "cli/launch/agents.h"
#include "cli/launch/child.h"
#include "server/json/field.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

constexpr const char* kUsualUrl = "http://127.0.0.1:8080";

std::string shell_word(std::string_view text) {
  std::string quoted = "'";
  for (const char letter : text) quoted += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return quoted + "'";
}

AgentServer ask_server(std::string_view url, const std::string& key) {
  const Bell never;
  std::string body;
  const int status = remote_endpoint(url, key)->exchange(
      "/v1/models", "", never, [&](int /*status*/, std::string_view bytes) { body += bytes; });
  if (status == 401) fail("the server needs its API key: give it with --api-key, or in LOCKSTEP_API_KEY");
  if (status != 200 || !is_json(body)) fail("{} lists no model: it answered with status {}", url, status);
  const JsonDocument document(body);
  const std::optional<Field> model = Field(document)["data"].first_item();
  if (!model || !(*model)["max_model_len"]) fail("{} does not say what context its model has", url);
  const int context = (*model)["max_model_len"].integer(1);
  const Field longest = (*model)["max_tokens"];
  return {server_root(url), (*model)["id"].text(), context, longest ? longest.integer(1) : context,
          (*model)["input_modalities"].json().find("image") != std::string::npos};
}

class LaunchCommand final : public Command {
 public:
  void declare(Options& options) override {
    options.add({"AGENT", "claude|codex|opencode", "The agent, which must be installed",
                 [this](const std::string& name) {
                   const auto found = std::ranges::find(coding_agents(), name, &Agent::program);
                   if (found == coding_agents().end()) fail("the agent is claude, codex or opencode, not '{}'", name);
                   agent_ = &*found;
                 },
                 true});
    options.model(target_, fmt::format("A model to serve, or the URL of a running server (default {})", kUsualUrl),
                  false);
    options.flag("--print", print_, "Show the settings instead of running the agent");
    key_ = environment_text(kAgentKeyVariable);
    options.text("--api-key", key_, "The server's key (default: LOCKSTEP_API_KEY; for a MODEL, a new one)");
    options.rest(agent_arguments_);
    Options served;
    flags_.declare(served);
    for (Options::Entry entry : served.entries()) {
      if (entry.name == "MODEL" || entry.name == "--api-key" || entry.name == "--host") continue;
      entry.take = [this, entry](const std::string& text) {
        entry.take(text);
        server_flags_.push_back(entry.placeholder.empty() ? entry.name : entry.name + "=" + text);
      };
      options.add(std::move(entry));
    }
    options.example("lockstep launch claude Qwen/Qwen3.5-0.8B --context 128k");
    options.example("lockstep launch codex http://127.0.0.1:8080 -- exec 'Fix the failing test'");
  }

  int run() override {
    const std::string program = find_program(std::string(agent_->program));
    if (program.empty() && !print_)
      fail("{} is not installed: there is no `{}` on the path", agent_->title, agent_->program);
    key_ = std::string(trim(key_));
    std::optional<Child> started;
    const bool is_url = target_.starts_with("http://") || target_.starts_with("https://");
    if (is_url && !server_flags_.empty())
      throw UsageError(fmt::format("{} is for a model that is served here, not for a URL", server_flags_.front()));
    if (flags_.engine.context > 0) expect_context(flags_.engine.context);
    const AgentServer server = ask_server(is_url ? target_ : start_server(started), key_);
    expect_context(server.context);

    const AgentSetup setup = agent_->setup(server);
    std::vector<std::string> words = {program};
    words.insert(words.end(), setup.arguments.begin(), setup.arguments.end());
    words.insert(words.end(), agent_arguments_.begin(), agent_arguments_.end());
    if (print_) {
      print(setup, words);
      if (started)
        log_line("That server is stopped again. For settings that last, run `lockstep serve` and give its URL.");
      return 0;
    }
    Child::Changes changes(setup.variables.begin(), setup.variables.end());
    for (const std::string& name : setup.unset) changes[name].reset();
    changes[setup.key_variable] = key_.empty() ? "none" : key_;
    return Child(words, changes, Child::Role::kForeground).wait();
  }

 private:
  void expect_context(int context) const {
    if (context >= agent_->least_context) return;
    fail("{} needs a context of {} tokens, and the server has {}: give it --context {}k or more", agent_->title,
         agent_->least_context, context, agent_->least_context >> 10);
  }

  // Returns its URL. Other users of the machine can reach the port, so it always has a key.
  std::string start_server(std::optional<Child>& server) {
    constexpr std::string_view kListening = "listening on ";
    if (key_.empty()) key_ = fresh_id("") + fresh_id("");
    std::vector<std::string> words = {std::filesystem::read_symlink("/proc/self/exe"), "serve", "--log-format=none",
                                      "--drain-seconds=0"};
    if (std::ranges::none_of(server_flags_, [](const std::string& flag) { return flag.starts_with("--port="); }))
      words.emplace_back("--port=0");
    words.insert(words.end(), server_flags_.begin(), server_flags_.end());
    words.insert(words.end(), {"--", target_});
    server.emplace(words, Child::Changes{{kAgentKeyVariable, key_}}, Child::Role::kService);
    while (const std::optional<std::string> line = server->read_line()) {
      if (line->starts_with(kListening)) return line->substr(kListening.size());
    }
    fail("the server did not start");
  }

  // As a shell takes it. The key is named, and not shown.
  void print(const AgentSetup& setup, std::span<const std::string> words) const {
    fmt::print("env");
    for (const std::string& name : setup.unset) fmt::print(" -u {}", name);
    fmt::print(" \\\n  {}=\"${{{}:-none}}\" \\\n", setup.key_variable, kAgentKeyVariable);
    for (const auto& [name, value] : setup.variables) fmt::print("  {}={} \\\n", name, shell_word(value));
    fmt::print("  {}", agent_->program);
    for (const std::string& word : words.subspan(1)) fmt::print(" {}", shell_word(word));
    fmt::print("\n");
  }

  const Agent* agent_ = nullptr;
  std::string target_ = kUsualUrl;
  std::string key_;
  bool print_ = false;
  std::vector<std::string> agent_arguments_;
  ServeFlags flags_;
  std::vector<std::string> server_flags_;
};

const CommandEntry kLaunchEntry("launch", "Run a coding agent on a model or a server", make_command<LaunchCommand>);

}  // namespace
}  // namespace lockstep
