#include "server/metrics.h"

#include <fmt/core.h>

#include <algorithm>

#include "ops/batch.h"
#include "server/service.h"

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

std::string ResponseCounts::text(std::string_view name, std::string_view help, std::string_view labels) const {
  std::string lines = metric_heading(name, help, "counter");
  for (size_t status = 0; status < counts_.size(); ++status) {
    // An alert on a rate misses the first event of a series that did not start at zero.
    const bool always = status == 200 || status == 429 || status == 500;
    const uint64_t count = counts_[status];
    if (always || count > 0) lines += fmt::format("{}{{{},status=\"{}\"}} {}\n", name, labels, status, count);
  }
  return lines;
}

// Routers and their dashboards read vLLM's names, so what has one there is given under both.
std::string metrics_text(const Service& service) {
  using Names = std::initializer_list<std::string_view>;
  const EngineStats stats = service.stats();
  const std::string labels = fmt::format("model_name=\"{}\"", metric_label(service.name));
  std::string text;
  const auto add = [&](Names names, std::string_view help, auto value) {
    for (const std::string_view name : names) {
      text += metric_heading(name, help, name.ends_with("_total") ? "counter" : "gauge");
      text += fmt::format("{}{{{}}} {}\n", name, labels, value);
    }
  };
  const auto add_histogram = [&](Names names, std::string_view help, const Histogram& histogram) {
    for (const std::string_view name : names) text += histogram.text(name, help, labels);
  };
  add({"lockstep_queued_requests", "vllm:num_requests_waiting"}, "Requests that wait for a lane.", stats.waiting);
  add({"lockstep_lanes_used", "vllm:num_requests_running"}, "Requests that hold a lane.", stats.running);
  add({"lockstep_lanes"}, "Lanes in all.", stats.lanes);
  add({"lockstep_pages_used"}, "Pages that lanes hold.", stats.pages_used);
  add({"lockstep_pages"}, "Pages in all.", stats.pages_total);
  add({"vllm:kv_cache_usage_perc"}, "Share of the pages in use, from 0 to 1.",
      stats.pages_total > 0 ? static_cast<double>(stats.pages_used) / stats.pages_total : 0);
  text += metric_heading("vllm:cache_config_info", "The size and number of pages.", "gauge");
  text += fmt::format("vllm:cache_config_info{{{},block_size=\"{}\",num_gpu_blocks=\"{}\"}} 1\n", labels, kPageTokens,
                      stats.pages_total);
  add({"lockstep_set_aside_total"}, "Times that a request gave up its lane for want of room.", stats.set_aside);
  add({"lockstep_prompt_cache_bytes"}, "Memory that the prompt cache holds.", stats.cache_bytes);
  add({"lockstep_prompt_cache_host_bytes"}, "Host memory that its prefixes take.", stats.host_cache_bytes);
  add({"lockstep_prompt_cache_disk_bytes"}, "What its folder holds.", stats.disk_cache_bytes);
  add({"lockstep_restored_tokens_total"}, "Tokens that came back from those two.", stats.restored_tokens);
  if (stats.link_bytes_per_second > 0) {
    add({"lockstep_expert_hits_total"}, "Chosen experts that were on the GPU.", stats.experts.hits);
    add({"lockstep_expert_misses_total"}, "Chosen experts that were not.", stats.experts.misses);
    add({"lockstep_expert_fetched_bytes_total"}, "Bytes of experts fetched from the host.",
        stats.experts.fetched_bytes);
    add({"lockstep_link_bytes_per_second"}, "The rate from host to GPU, as measured at the start.",
        stats.link_bytes_per_second);
  }
  add({"lockstep_prompt_tokens_total", "vllm:prompt_tokens_total", "vllm:prefix_cache_queries_total"},
      "Tokens of prompts.", stats.prompt_tokens);
  add({"lockstep_cached_tokens_total", "vllm:prefix_cache_hits_total"},
      "Tokens of prompts that were found in the cache.", stats.cached_tokens);
  if (service.sights) {
    add({"lockstep_decoded_files_total"}, "Images and videos decoded.", service.sights->decoded.load());
    add({"lockstep_encoded_pictures_total"}, "Pictures that went through the tower.", stats.pictures);
  }
  add({"lockstep_rounds_total"}, "Rounds run.", stats.rounds);
  add({"lockstep_generated_tokens_total", "vllm:generation_tokens_total"}, "Tokens of replies.",
      stats.generated_tokens);
  add({"lockstep_drafted_tokens_total"}, "Drafts verified.", stats.drafted);
  add({"lockstep_accepted_tokens_total"}, "Drafts accepted.", stats.accepted);
  add_histogram({"lockstep_first_token_seconds", "vllm:time_to_first_token_seconds"},
                "From a request to its first token.", service.latencies.first_token);
  add_histogram({"lockstep_token_gap_seconds", "vllm:inter_token_latency_seconds"}, "Between a reply's rounds.",
                service.latencies.token_gap);
  return text + service.responses.text("lockstep_http_responses_total", "Responses by their status.", labels);
}

}  // namespace lockstep
