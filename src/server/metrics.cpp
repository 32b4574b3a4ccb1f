#include "server/metrics.h"

#include <fmt/core.h>

#include <algorithm>

namespace lockstep {
namespace {

std::string metric_label(std::string_view value) {
  std::string escaped;
  for (const char c : value) {
    if (c == '"' || c == '\\' || c == '\n') escaped += '\\';
    escaped += c == '\n' ? 'n' : c;
  }
  return escaped;
}

std::string metric_heading(std::string_view name, std::string_view help, std::string_view type) {
  return fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help, type);
}

}  // namespace

void Histogram::observe(double seconds) {
  ++counts_[static_cast<size_t>(std::ranges::lower_bound(kBoundSeconds, seconds) - kBoundSeconds.begin())];
  sum_seconds_ += seconds;
}

std::string Histogram::text(std::string_view name, std::string_view help, std::string_view labels) const {
  std::string lines = metric_heading(name, help, "histogram");
  uint64_t total = 0;
  for (size_t i = 0; i < counts_.size(); ++i) {
    total += counts_[i];
    const std::string bound = i < kBoundSeconds.size() ? fmt::format("{}", kBoundSeconds[i]) : "+Inf";
    lines += fmt::format("{}_bucket{{{},le=\"{}\"}} {}\n", name, labels, bound, total);
  }
  return lines + fmt::format("{0}_sum{{{1}}} {2}\n{0}_count{{{1}}} {3}\n", name, labels, sum_seconds_.load(), total);
}

std::string metrics_text(std::string_view model, const EngineStats& stats, const Latencies& latencies) {
  const std::string labels = fmt::format("model_name=\"{}\"", metric_label(model));
  std::string text;
  const auto add = [&](std::string_view name, std::string_view help, auto value) {
    text += metric_heading(name, help, name.ends_with("_total") ? "counter" : "gauge");
    text += fmt::format("{}{{{}}} {}\n", name, labels, value);
  };
  // Routers read these three under vLLM's names.
  add("vllm:num_requests_running", "Requests that hold a lane.", stats.running);
  add("vllm:num_requests_waiting", "Requests that wait for a lane.", stats.waiting);
  add("vllm:kv_cache_usage_perc", "Share of the pages in use, from 0 to 1.",
      stats.pages_total > 0 ? static_cast<double>(stats.pages_used) / stats.pages_total : 0);
  add("lockstep_prompt_cache_bytes", "Memory that the prompt cache holds.", stats.cache_bytes);
  add("lockstep_rounds_total", "Rounds run.", stats.rounds);
  add("lockstep_prompt_tokens_total", "Tokens of prompts.", stats.prompt_tokens);
  add("lockstep_cached_tokens_total", "Tokens of prompts that were found in the cache.", stats.cached_tokens);
  add("lockstep_generated_tokens_total", "Tokens of replies.", stats.generated_tokens);
  add("lockstep_drafted_tokens_total", "Drafts verified.", stats.drafted);
  add("lockstep_accepted_tokens_total", "Drafts accepted.", stats.accepted);
  text += latencies.first_token.text("lockstep_first_token_seconds", "From a request to its first token.", labels);
  return text + latencies.token_gap.text("lockstep_token_gap_seconds", "Between a reply's rounds.", labels);
}

}  // namespace lockstep
