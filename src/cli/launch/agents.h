// How each coding agent is pointed at a server, without a change to its own configuration.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// An agent finds the server's key in this variable.
inline constexpr const char* kAgentKeyVariable = "LOCKSTEP_API_KEY";

struct AgentServer {
  std::string url;  // without /v1
  std::string model;
  int context = 0;
  int longest_reply = 0;
  bool sees = false;
};

struct AgentSetup {
  std::vector<std::pair<std::string, std::string>> variables;
  std::vector<std::string> unset;  // they would send it elsewhere, or send the server another's key
  std::string key_variable = kAgentKeyVariable;
  std::vector<std::string> arguments;  // before the user's
};

struct Agent {
  std::string_view program;
  std::string_view title;
  int least_context;  // its first request, and room for a reply
  AgentSetup (*setup)(const AgentServer&);
};

std::span<const Agent> coding_agents();

}  // namespace lockstep
