#include "server/service.h"

#include <sys/random.h>

#include <algorithm>
#include <array>
#include <ctime>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "ops/arithmetic_version.h"

namespace lockstep {
namespace {

SamplingSettings default_sampling(const GenerationDefaults& recommended, const ServiceOptions& flags) {
  return {.temperature = flags.temperature.value_or(recommended.temperature.value_or(1)),
          .top_p = flags.top_p.value_or(recommended.top_p.value_or(1)),
          .min_p = flags.min_p.value_or(recommended.min_p.value_or(0)),
          .top_k = flags.top_k.value_or(recommended.top_k.value_or(0)),
          .repetition_penalty = static_cast<float>(recommended.repetition_penalty.value_or(1))};
}

std::string system_fingerprint(const Checkpoint& checkpoint, const DeviceInfo& device) {
  return fmt::format("fp-{:016x}-{}-{}-v{}", checkpoint.identity(), device.backend, device.generation,
                     kArithmeticVersion);
}

EngineOptions with_added_tokens(EngineOptions options, const Tokenizer& tokenizer, int vocabulary) {
  options.added_tokens = tokenizer.added_tokens();
  std::erase_if(options.added_tokens, [&](Token token) { return token >= vocabulary; });
  return options;
}

}  // namespace

Service::Service(const Checkpoint& checkpoint, Backend& ops, Model& model, EngineOptions engine_options,
                 ServiceOptions service_options)
    : options(std::move(service_options)),
      name(valid_utf8(options.name.empty() ? checkpoint.name() : options.name)),
      device(ops.device.info().name),
      fingerprint(system_fingerprint(checkpoint, ops.device.info())),
      started_at(unix_seconds()),
      vocabulary(model.info().vocabulary),
      end_tokens(checkpoint.stop_ids()),
      sampling(default_sampling(checkpoint.generation(), options)),
      tokenizer(checkpoint.tokenizer_json(), checkpoint.tokenizer_config_json()),
      chat_template(checkpoint.chat_template()),
      chat(tokenizer, chat_template),
      grammars(tokenizer, vocabulary, end_tokens),
      engine(ops, model, with_added_tokens(std::move(engine_options), tokenizer, vocabulary)) {}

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
