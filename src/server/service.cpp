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
std::string system_fingerprint(const Checkpoint& checkpoint, const ServiceOptions& flags, const DeviceInfo& device) {
  constexpr size_t kDigits = 16;
  const SamplingSettings sampling = default_sampling(checkpoint.generation(), flags);
  std::string settings = fmt::format("{} {} {} {} {} {} {}", checkpoint.identity(), sampling.temperature,
                                     sampling.top_p, sampling.min_p, std::max(sampling.top_k, 0),
                                     flags.max_tokens.value_or(0), flags.thinking ? int{*flags.thinking} : -1);
  if (flags.repetition_penalty || flags.frequency_penalty || flags.presence_penalty || flags.max_tokens_cap ||
      !flags.reasoning_effort.empty()) {
    settings += fmt::format(" {} {} {} {} {}", sampling.repetition_penalty, sampling.frequency_penalty,
                            sampling.presence_penalty, flags.max_tokens_cap.value_or(0), flags.reasoning_effort);
  }
  return fmt::format("fp-{}-{}-{}-v{}", sha256_hex(settings).substr(0, kDigits), device.backend, device.generation,
                     kArithmeticVersion);
}

// How slots and pages are laid out may change with any build, so the program's own bytes are part of the identity.
EngineOptions for_model(EngineOptions options, const Checkpoint& checkpoint, const Tokenizer& tokenizer,
                        int vocabulary) {
  if (!options.prompt_cache_dir.empty())
    options.weights_identity = checkpoint.identity() + sha256_hex(map_file("/proc/self/exe").text());
  options.added_tokens = tokenizer.added_tokens();
  std::erase_if(options.added_tokens, [&](Token token) { return token >= vocabulary; });
  return options;
}

}  // namespace

Service::Service(const Checkpoint& checkpoint, Backend& ops, Model& model, EngineOptions engine_options,
                 ServiceOptions service_options)
    : recommended(checkpoint.generation()),
      options(with_recommended_limit(std::move(service_options), recommended)),
      name(valid_utf8(options.name.empty() ? checkpoint.name() : options.name)),
      device(ops.device.info().name),
      fingerprint(system_fingerprint(checkpoint, options, ops.device.info())),
      model_fingerprint(system_fingerprint(checkpoint, {}, ops.device.info())),
      started_at(unix_seconds()),
      vocabulary(model.info().vocabulary),
      end_tokens(checkpoint.stop_ids()),
      sampling(default_sampling(checkpoint.generation(), options)),
      tokenizer(checkpoint.tokenizer_json(), checkpoint.tokenizer_config_json()),
      chat_template(checkpoint.chat_template()),
      chat(tokenizer, chat_template, checkpoint.tool_template()),
      grammars(tokenizer, vocabulary, end_tokens),
      held_memory(static_cast<size_t>(options.request_memory_mib.value_or(std::numeric_limits<int>::max())) << 20),
      reading_memory(kReadingMemoryBytes),
      engine(ops, model, for_model(std::move(engine_options), checkpoint, tokenizer, vocabulary)),
      sights(model.tower() != nullptr ? std::make_unique<SightStore>(checkpoint.size_rules(), engine.context())
                                      : nullptr) {}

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
