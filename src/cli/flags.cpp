#include "cli/flags.h"

#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "base/text_file.h"
#include "diagnostics/bench/ablations.h"

namespace lockstep {
namespace {

Ablations add_ablations(const std::string& list, Ablations ablate) {
  for (const std::string& name : split_list(list)) {
    if (name == "sampled-heads") {
      ablate.sampled_mtp = true;
    } else if (name == "batch-heads") {
      ablate.batch_mtp = true;
    } else if (name == "deltanet-lanes") {
      ablate.deltanet_lanes = true;
    } else {
      fail("--ablate takes a list of sampled-heads, batch-heads and deltanet-lanes, not '{}'", name);
    }
  }
  return ablate;
}

void declare_engine(Options& options, EngineOptions& engine) {
  const Ablations ablate = {.sampled_mtp = environment_text("TF_FLASHNEXT_SAMPLED_HEADS") == "0",
                            .batch_mtp = environment_text("TF_FLASHNEXT_BATCH_HEADS") == "0",
                            .deltanet_lanes = environment_text("TF_FLASHNEXT_GDN_LANES") == "0"};
  engine.make_round = ablated_rounds(ablate);

  options.integer("--context", engine.context, "Most tokens in a prompt and its reply (default: all that fit)");
  options.add({"--parallel", "auto|N",
               fmt::format("Streams decoded together; more queue (default {})", engine.parallel),
               [&engine](const std::string& text) {
                 if (text != "auto") engine.parallel = parse_integer("--parallel", text, 1, 4096);
               }});
  options.integer("--prompt-chunk", engine.prompt_chunk, "Most prompt tokens in a pass (default: suits the backend)");
  options.add(
      {"--drafts", "auto|N", "Most drafts in a window; 0 for none (default auto)", [&engine](const std::string& text) {
         if (text != "auto") engine.drafts = parse_integer("--drafts", text, 0, kMaxDrafts);
       }});
  options.add({"--confidence", "P", "End a chain of drafts when its probability falls under this; 0 never does",
               [&engine](const std::string& text) {
                 engine.confidence = static_cast<float>(parse_real("--confidence", text, 0, 1));
               }});
  options.real("--prompt-cache-gib", engine.prompt_cache_gib, "Cap on the prompt cache; 0 turns it off", 0, 1e6);
  options.real("--prompt-cache-host-gib", engine.prompt_cache_host_gib,
               "Cap on the host memory for prefixes that it evicts (default: up to 16)", 0, 1e6);
  options.text("--prompt-cache-dir", engine.prompt_cache_dir, "Keep prefixes in this folder, across restarts");
  options.real("--prompt-cache-dir-gib", engine.prompt_cache_dir_gib,
               fmt::format("Cap on that folder (default {})", engine.prompt_cache_dir_gib), 0, 1e6);
  options.add({"--no-vision", "", "Leave the vision tower unloaded",
               [&engine](const std::string&) { engine.picture_rows = 0; }});
  options.add({"--picture-tokens", "N",
               fmt::format("Most tokens of an image; a larger one is shrunk (default {})", engine.picture_rows),
               [&engine](const std::string& text) {
                 const int rows = parse_integer("--picture-tokens", text, 4, 16384);
                 if (engine.picture_rows > 0) engine.picture_rows = rows;
               }});
  options.add({"--ablate", "LIST", "Split by lane, to measure: sampled-heads,batch-heads,deltanet-lanes",
               [&engine, ablate](const std::string& text) {
                 engine.make_round = ablated_rounds(add_ablations(text, ablate));
               }});
}

void declare_training(Options& options, ServeFlags& flags) {
  constexpr size_t kAdapterRoomBytes = size_t{768} << 20;
  ServiceOptions& service = flags.service;
  const auto add_adapter = [&](const std::string& text) {
    const size_t equals = std::filesystem::exists(text) ? std::string::npos : text.find('=');
    const std::filesystem::path folder = equals == std::string::npos ? text : text.substr(equals + 1);
    if (!std::filesystem::is_directory(folder)) fail("--lora: {} is no folder", folder.string());
    const std::string name =
        equals == std::string::npos ? std::filesystem::canonical(folder).filename().string() : text.substr(0, equals);
    if (!service.adapters.emplace(valid_utf8(name), folder).second)
      fail("--lora names {} twice: write NAME=PATH", name);
    flags.engine.spare_bytes = kAdapterRoomBytes;
  };
  options.add({.name = "--lora",
               .placeholder = "PATH",
               .help = "A LoRA adapter, under its folder's name or as NAME=PATH; may be repeated",
               .take = add_adapter,
               .repeats = true});
  options.add({"--allow-updates", "PATH",
               "Let clients pause the server, and load weights and adapters from under this folder",
               [&](const std::string& text) {
                 if (!std::filesystem::is_directory(text)) fail("--allow-updates: {} is no folder", text);
                 service.update_folder = std::filesystem::canonical(text);
                 flags.engine.spare_bytes = kAdapterRoomBytes;
               }});
  options.add({"--logprobs-mode", "raw_logprobs|processed_logprobs",
               "Before or after penalties, temperature and cuts (default: raw)", [&](const std::string& text) {
                 if (text != "raw_logprobs" && text != "processed_logprobs")
                   fail("--logprobs-mode takes raw_logprobs or processed_logprobs, not '{}'", text);
                 service.logprobs_mode = text == "raw_logprobs" ? LogprobsMode::kRaw : LogprobsMode::kProcessed;
               }});
  options.choice("--routed-experts", service.routed_experts, {"vllm", "prime-rl"},
                 "Give every reply of /inference/v1/generate its experts, in this form");
}

}  // namespace

std::string environment_text(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): read before any thread starts
  return value == nullptr ? "" : value;
}

void BackendFlags::declare(Options& options) {
  options.choice("--backend", backend, {"auto", "cpu", "cuda"},
                 "Where to compute (default auto: CUDA if there is an NVIDIA GPU)");
  options.integer("--threads", threads, "Threads of the CPU backend (default: one a core)", 0, 4096);
  options.real("--gpu-memory-gib", gpu_memory_gib, "Cap on all that the process takes on the GPU", 1, 1e6);
}

void RankFlags::declare(Options& options) {
  for (const std::string name : {"--tp", "--tensor-parallel-size"}) {
    options.add({name, "1|2|4",
                 name == "--tp" ? "Spread the model over so many GPUs, with the same replies" : "The same as --tp",
                 [this, name](const std::string& text) {
                   if (text != "1" && text != "2" && text != "4") fail("{} takes 1, 2 or 4, not '{}'", name, text);
                   count = std::stoi(text);
                 }});
  }
  options.integer("--rank", rank, "Which of them this is, where each is started by itself. Rank 0 serves", 0,
                  kMostDevices - 1);
  options.text("--master", master, "Rank 0's address, where it listens for the others with no key");
  options.integer("--master-port", master_port, fmt::format("Its port for that (default {})", master_port), 1, 65535);
}

void RankFlags::expect_master() const {
  if (master.empty()) throw UsageError("--rank needs --master, with the address of rank 0");
}

void ServeFlags::declare(Options& options) {
  options.model(model, "A folder, a GGUF file, a Hugging Face name, or synthetic:flash-next-fp4");
  options.add({"--draft-model", "PATH", "The GGUF file of a GGUF model's MTP head (default: one beside it)",
               [this](const std::string& path) { draft_model = path; }});
  options.add({"--mmproj", "PATH", "The GGUF file of a GGUF model's vision tower (default: one beside it)",
               [this](const std::string& path) { mmproj = path; }});
  options.text("--host", host, "Address to listen on (default 127.0.0.1)");
  options.integer("--port", port, "Port to listen on; 0 picks a free one (default 8080)", 0, 65535);
  options.text("--name", service.name, "The model's name in /v1/models (default: MODEL's)");
  options.add({"--api-key", "TEXT", "Require this key of clients (default: LOCKSTEP_API_KEY, or none)",
               [this](const std::string& key) { api_key = key; }});

  device.declare(options);
  ranks.declare(options);
  declare_engine(options, engine);
  options.add({"--media-hosts", "LIST",
               "Fetch images and videos from these hosts, each NAME or NAME:PORT (default: none)",
               [this](const std::string& text) {
                 for (const std::string& name : split_list(text)) {
                   if (name.find_first_of("/*@") != std::string::npos)
                     fail("--media-hosts takes NAME or NAME:PORT, not '{}'", name);
                   service.media_hosts.push_back(name);
                 }
               }});
  declare_training(options, *this);
  options.choice("--kv-cache", kv_cache, {"bf16"}, "Type of the cached keys and values");

  options.integer("--max-tokens", service.max_tokens, "Default limit on a reply (default: the room left)", 1);
  options.real("--temperature", service.temperature, "Default temperature; 0 is greedy", 0, 1e6);
  options.real("--top-p", service.top_p, "Default top_p", 0, 1);
  options.integer("--top-k", service.top_k, "Default top_k; 0 keeps every token", -1);
  options.real("--min-p", service.min_p, "Default min_p", 0, 1);
  options.real("--repetition-penalty", service.repetition_penalty, "Default repetition_penalty", 0.01, 100);
  options.real("--frequency-penalty", service.frequency_penalty, "Default frequency_penalty", -2, 2);
  options.real("--presence-penalty", service.presence_penalty, "Default presence_penalty", -2, 2);
  options.integer("--max-tokens-cap", service.max_tokens_cap, "Limit on a reply, whatever a request asks for", 1);
  options.add({"--chat-template", "PATH", "A Jinja template in place of the model's", [this](const std::string& path) {
                 chat_template = read_text_file(path);
                 if (trim(*chat_template).empty()) fail("--chat-template {} is empty", path);
               }});
  options.choice("--reasoning-effort", service.reasoning_effort,
                 {"none", "minimal", "low", "medium", "high", "xhigh", "max"},
                 "Default effort (default: the template's)");
  options.add({"--thinking", "", "Reason before answering, unless a request says otherwise",
               [this](const std::string&) { service.thinking = true; }});
  options.add({"--no-thinking", "", "Answer at once, unless a request says otherwise",
               [this](const std::string&) { service.thinking = false; }});
}

void ServeFlags::declare_some(Options& options, const std::vector<std::string>& names) {
  Options all;
  declare(all);
  for (const Options::Entry& entry : all.entries()) {
    if (std::ranges::find(names, entry.name) != names.end()) options.add(entry);
  }
}

}  // namespace lockstep
