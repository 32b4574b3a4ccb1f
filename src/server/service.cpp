#include "server/service.h"

#include <sys/random.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <limits>

#include "base/error.h"
#include "base/fingerprint.h"
#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/files.h"
#include "ops/arithmetic_version.h"

namespace lockstep {
namespace {

constexpr size_t kReadingMemoryBytes = size_t{768} << 20;

ServiceOptions with_recommended_limit(ServiceOptions flags, const GenerationDefaults& recommended) {
  if (!flags.max_tokens) flags.max_tokens = recommended.max_new_tokens;
  for (const std::string& key : recommended.unserved) log_info("generation_config.json: {} is not served", key);
  return flags;
}

SamplingSettings default_sampling(const GenerationDefaults& recommended, const ServiceOptions& flags) {
  return {.temperature = flags.temperature.value_or(recommended.temperature.value_or(1)),
          .top_p = flags.top_p.value_or(recommended.top_p.value_or(1)),
          .min_p = flags.min_p.value_or(recommended.min_p.value_or(0)),
          .top_k = flags.top_k.value_or(recommended.top_k.value_or(0)),
          .repetition_penalty =
              static_cast<float>(flags.repetition_penalty.value_or(recommended.repetition_penalty.value_or(1))),
          .frequency_penalty =
              static_cast<float>(flags.frequency_penalty.value_or(recommended.frequency_penalty.value_or(0))),
          .presence_penalty =
              static_cast<float>(flags.presence_penalty.value_or(recommended.presence_penalty.value_or(0)))};
}

// Every flag that stands in for a field of a request belongs here. The identity covers the checkpoint's own defaults.
std::string system_fingerprint(const Service& service, const std::string& identity, const ServiceOptions& flags) {
  constexpr size_t kDigits = 16;
  const SamplingSettings sampling = default_sampling(service.recommended, flags);
  std::string settings = fmt::format("{} {} {} {} {} {} {}", identity, sampling.temperature, sampling.top_p,
                                     sampling.min_p, std::max(sampling.top_k, 0), flags.max_tokens.value_or(0),
                                     flags.thinking ? int{*flags.thinking} : -1);
  if (flags.repetition_penalty || flags.frequency_penalty || flags.presence_penalty || flags.max_tokens_cap ||
      !flags.reasoning_effort.empty()) {
    settings += fmt::format(" {} {} {} {} {}", sampling.repetition_penalty, sampling.frequency_penalty,
                            sampling.presence_penalty, flags.max_tokens_cap.value_or(0), flags.reasoning_effort);
  }
  if (flags.logprobs_mode) settings += fmt::format(" mode {}", static_cast<int>(*flags.logprobs_mode));
  return fmt::format("fp-{}-{}-{}-v{}", sha256_hex(settings).substr(0, kDigits), service.device.backend,
                     service.device.generation, kArithmeticVersion);
}

Edition first_edition(const Checkpoint& checkpoint, const ModelInfo& model, const ServiceOptions& flags) {
  Edition edition{std::make_shared<WeightsVersion>(WeightsVersion{"0", checkpoint.identity()})};
  for (const auto& [name, folder] : flags.adapters) edition.adapters[name] = read_adapter(folder, model.adapter_sites);
  edition.has_had_adapters = !edition.adapters.empty();
  return edition;
}

}  // namespace

Service::Service(const Checkpoint& checkpoint, Backend& ops, Model& model, EngineOptions given,
                 ServiceOptions service_options)
    : recommended(checkpoint.generation()),
      options(with_recommended_limit(std::move(service_options), recommended)),
      name(valid_utf8(options.name.empty() ? checkpoint.name() : options.name)),
      device(ops.device.info()),
      started_at(unix_seconds()),
      vocabulary(model.info().vocabulary),
      routes(model.info().routes),
      end_tokens(checkpoint.stop_ids()),
      sampling(default_sampling(checkpoint.generation(), options)),
      tokenizer(checkpoint.tokenizer_json(), checkpoint.tokenizer_config_json()),
      chat_template(checkpoint.chat_template()),
      chat(tokenizer, chat_template, checkpoint.tool_template()),
      grammars(tokenizer, vocabulary, end_tokens),
      edition(first_edition(checkpoint, model.info(), options)),
      held_memory(static_cast<size_t>(options.request_memory_mib.value_or(std::numeric_limits<int>::max())) << 20),
      reading_memory(kReadingMemoryBytes),
      engine(ops, model, engine_options(std::move(given), edition.get()->weights)),
      sights(model.tower() != nullptr ? std::make_unique<SightStore>(checkpoint.size_rules(), engine.context())
                                      : nullptr) {}

std::string Service::fingerprint(const WeightsVersion& weights, const Adapter* adapter) const {
  return system_fingerprint(*this, weights.identity + (adapter != nullptr ? adapter->digest : ""), options);
}

std::string Service::model_fingerprint() const {
  const std::shared_ptr<const Edition> current = edition.get();
  std::string identity = current->weights->identity;
  for (const auto& [adapter_name, adapter] : current->adapters) identity += adapter_name + adapter->digest;
  return system_fingerprint(*this, identity, {.logprobs_mode = options.logprobs_mode});
}

// How slots and pages are laid out may change with any build, so the program's own bytes are part of the identity.
EngineOptions Service::engine_options(EngineOptions given, WeightsVersionPtr weights) const {
  if (!given.prompt_cache_dir.empty())
    given.weights_identity = weights->identity + sha256_hex(map_file("/proc/self/exe").text());
  given.weights = std::move(weights);
  given.added_tokens = tokenizer.added_tokens();
  std::erase_if(given.added_tokens, [&](Token token) { return token >= vocabulary; });
  return given;
}

EngineStats Service::stats() const {
  EngineStats all = engine.stats();
  all.waiting += held_back_replies;
  return all;
}

int64_t unix_seconds() { return std::time(nullptr); }

std::string iso_time(int64_t unix_time) {
  const auto time = static_cast<std::time_t>(unix_time);
  std::tm fields{};
  gmtime_r(&time, &fields);
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%FT%TZ", &fields)};
}

uint64_t fresh_bits() {
  uint64_t bits = 0;
  if (getentropy(&bits, sizeof bits) != 0) fail("the system gives no random bits");
  return bits;
}

std::string fresh_id(std::string_view prefix) {
  return fmt::format("{}{:016x}{:08x}", prefix, fresh_bits(), fresh_bits() >> 32);
}

}  // namespace lockstep
