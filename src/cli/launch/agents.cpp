#include "cli/launch/agents.h"

#include <algorithm>
#include <array>
#include <fstream>

#include "base/error.h"
#include "base/fingerprint.h"
#include "checkpoint/hub/hub_settings.h"
#include "server/json/json_writer.h"

namespace lockstep {
namespace {

// Agents keep this much of the context free, so it must be a small part of it.
int reply_tokens(const AgentServer& server) { return std::min({server.longest_reply, server.context / 4, 32000}); }

Json modalities(const AgentServer& server) {
  return server.sees ? Json::list({"text", "image"}) : Json::list({"text"});
}

AgentSetup claude_setup(const AgentServer& server) {
  const std::string context = std::to_string(server.context);
  AgentSetup setup{.variables = {{"ANTHROPIC_BASE_URL", server.url},
                                 {"CLAUDE_CODE_MAX_CONTEXT_TOKENS", context},
                                 {"CLAUDE_CODE_MAX_OUTPUT_TOKENS", std::to_string(reply_tokens(server))},
                                 {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"},
                                 {"ENABLE_TOOL_SEARCH", "true"}},
                   .unset = {"ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CODE_USE_BEDROCK",
                             "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY"},
                   .key_variable = "ANTHROPIC_AUTH_TOKEN"};
  for (const char* name : {"ANTHROPIC_MODEL", "ANTHROPIC_DEFAULT_OPUS_MODEL", "ANTHROPIC_DEFAULT_SONNET_MODEL",
                           "ANTHROPIC_DEFAULT_HAIKU_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"}) {
    setup.variables.emplace_back(name, server.model);
  }
  return setup;
}

// Codex takes a model's facts, and with them its instructions, only from a file.
std::string codex_catalog(const AgentServer& server) {
  constexpr std::string_view kInstructions =
      "You are a coding agent in the user's terminal. Use your tools to read files, run commands and make changes. "
      "Look at the code before you change it, keep each change to what was asked, and check it by running it. Go on "
      "until the task is done. Then say briefly what you changed, and what you could not check.";
  Json levels = Json::list();
  for (const char* level : {"low", "medium", "high"})
    levels.push(Json::object({{"effort", level}, {"description", level}}));
  const Json model = Json::object(
      {{"slug", server.model},
       {"display_name", server.model},
       {"base_instructions", kInstructions},
       {"context_window", server.context},
       {"auto_compact_token_limit", server.context - reply_tokens(server)},
       {"supported_reasoning_levels", levels},
       {"default_reasoning_summary", "auto"},
       {"input_modalities", modalities(server)},
       {"shell_type", "unified_exec"},
       {"visibility", "list"},
       {"supported_in_api", true},
       {"priority", 0},
       {"support_verbosity", false},
       {"supports_parallel_tool_calls", true},
       {"supports_reasoning_summaries", true},
       {"truncation_policy", Json::object({{"mode", "tokens"}, {"limit", std::min(10000, server.context / 8)}})},
       {"experimental_supported_tools", Json::list()}});
  const std::string text = Json::object({{"models", Json::list({model})}}).text();
  const std::filesystem::path path =
      std::filesystem::absolute(hub_home()) / "assets/lockstep/codex" / (sha256_hex(text) + ".json");
  std::filesystem::create_directories(path.parent_path());
  std::error_code absent;
  if (std::filesystem::file_size(path, absent) != text.size() && !(std::ofstream(path) << text << std::flush))
    fail("cannot write {}", path.string());
  return path;
}

AgentSetup codex_setup(const AgentServer& server) {
  AgentSetup setup;
  // JSON's strings are TOML's too.
  const auto set = [&](std::string_view key, const Json& value) {
    setup.arguments.insert(setup.arguments.end(), {"-c", fmt::format("{}={}", key, value.text())});
  };
  set("model", server.model);
  set("model_provider", "lockstep");
  set("model_providers.lockstep.name", "Lockstep");
  set("model_providers.lockstep.base_url", server.url + "/v1");
  set("model_providers.lockstep.wire_api", "responses");
  set("model_providers.lockstep.env_key", kAgentKeyVariable);
  set("model_context_window", server.context);
  set("model_catalog_json", codex_catalog(server));
  set("web_search", "disabled");
  return setup;
}

AgentSetup opencode_setup(const AgentServer& server) {
  std::string name = server.model;
  std::erase(name, '{');  // OpenCode would put a variable or a file in the place of {env:...} or {file:...}
  const Json limit = Json::object({{"context", server.context}, {"output", reply_tokens(server)}});
  const Json model =
      Json::object({{"name", name},
                    {"limit", limit},
                    {"tool_call", true},
                    {"reasoning", true},
                    {"modalities", Json::object({{"input", modalities(server)}, {"output", Json::list({"text"})}})}});
  const Json provider = Json::object(
      {{"npm", "@ai-sdk/openai-compatible"},
       {"name", "Lockstep"},
       {"options",
        Json::object({{"baseURL", server.url + "/v1"}, {"apiKey", fmt::format("{{env:{}}}", kAgentKeyVariable)}})},
       {"models", Json::object({{name, model}})}});
  const Json config = Json::object({{"model", "lockstep/" + name},
                                    {"small_model", "lockstep/" + name},
                                    {"provider", Json::object({{"lockstep", provider}})}});
  return {.variables = {{"OPENCODE_CONFIG_CONTENT", config.text()}}};
}

constexpr std::array kAgents = std::to_array<Agent>({{"claude", "Claude Code", 65536, claude_setup},
                                                     {"codex", "Codex", 16384, codex_setup},
                                                     {"opencode", "OpenCode", 16384, opencode_setup}});

}  // namespace

std::span<const Agent> coding_agents() { return kAgents; }

}  // namespace lockstep
