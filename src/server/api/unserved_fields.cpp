#include "server/api/unserved_fields.h"

#include <fmt/core.h>

#include <array>

namespace lockstep {
namespace {

// A number, and the one or two values that turn it off.
struct UnservedNumber {
  std::string_view name;
  double also_off = 0;
  double off = 0;
};

constexpr auto kUnservedSamplers = std::to_array<UnservedNumber>({
    {"adaptive_target", -1, -1},
    {"diversity_penalty"},
    {"dry_multiplier"},
    {"dynatemp_range"},
    {"encoder_repetition_penalty", 1, 1},
    {"epsilon_cutoff"},
    {"eta_cutoff"},
    {"guidance_scale", 1, 1},
    {"min_keep", 0, 1},
    {"mirostat"},
    {"mirostat_mode"},
    {"n_indent"},
    {"no_repeat_ngram_size"},
    {"num_beams", 1, 1},
    {"penalty_alpha"},
    {"smoothing_factor"},
    {"t_max_predict_ms", -1, 0},
    {"tfs", 1, 1},
    {"tfs_z", 1, 1},
    {"top_a"},
    {"top_n_sigma", -1, 0},
    {"typ_p", 1, 1},
    {"typical", 1, 1},
    {"typical_p", 1, 1},
    {"xtc_probability"},
});

void refuse_unless_off(const Field& object, const UnservedNumber& number, std::string_view advice = {}) {
  const Field field = object[number.name];
  if (field.is_empty() || field.equals(number.also_off) || field.equals(number.off)) return;
  field.refuse(fmt::format("is not served, unless it is {}{}", number.off, advice));
}

void refuse_unserved_sampling(const Field& object) {
  if (!object) return;
  for (const UnservedNumber& sampler : kUnservedSamplers) refuse_unless_off(object, sampler);
  refuse_features(object, {"use_beam_search", "samplers", "sampler_order", "dynamic_temperature", "logits_processors",
                           "custom_logit_processor", "custom_params", "vllm_xargs", "repetition_detection", "watermark",
                           "watermarking", "token_healing", "negative_prompt"});
  refuse_features(object,
                  {"allowed_token_ids", "bad_words", "bad_words_ids", "banned_strings", "banned_tokens",
                   "custom_token_bans", "suppress_tokens", "sequence_bias"},
                  "is not served: logit_bias makes tokens more or less likely");
}

void refuse_unserved_grammars(const Field& body) {
  constexpr std::string_view kAdvice = "is not served: send a JSON schema, a regex, a grammar or choices";
  refuse_features(body, {"grammar_string", "grammar_lazy", "structural_tag"}, kAdvice);
  refuse_features(body["structured_outputs"], {"structural_tag"}, kAdvice);
  refuse_features(body, {"response_schema", "response_json_schema", "response_mime_type", "output_schema", "json_mode"},
                  "is not served: send response_format");
  refuse_features(body, {"guided_whitespace_pattern"});
  refuse_features(body["structured_outputs"],
                  {"whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"});
}

void refuse_unserved_reports(const Field& body) {
  refuse_unless_off(body, {"n_probs"}, ": send logprobs and top_logprobs");
  refuse_features(body, {"logprob_token_ids", "post_sampling_probs", "response_fields", "return_hidden_states",
                         "return_sampling_mask", "return_token_offsets", "return_prompt_text"});
}

// What would stand in the prompt, or cut it.
void refuse_unserved_inputs(const Field& body) {
  refuse_features(body, {"prompt_logprobs"}, "is not served: a completion with echo and logprobs scores its prompt");
  refuse_unless_off(body, {"truncate_prompt_tokens", -1, -1}, ": a prompt is never cut");
  refuse_features(body, {"suffix", "input_prefix", "input_suffix", "prompt_embeds", "input_embeds", "images",
                         "image_data", "multi_modal_data", "mcp_servers", "container", "moderation",
                         "search_parameters", "enable_search", "compaction", "plugins", "safe_prompt"});
  refuse_features(body, {"input_ids"}, "is not served: a completion takes token ids as its prompt");
  refuse_features(body, {"previous_response_id", "previous_input_messages", "conversation", "thread", "session_params"},
                  "is not served, since no conversation is stored here: send the whole history");
  refuse_features(body, {"extra_body", "sampling_params", "parameters", "generation_config", "generationConfig"},
                  "is not read: put its members at the top of the request");
  // An empty object turns it on.
  if (const Field search = body["web_search_options"]) search.refuse("is not served: there are no hosted tools");
}

}  // namespace

void refuse_features(const Field& object, std::initializer_list<std::string_view> fields, std::string_view reason) {
  for (const std::string_view name : fields) {
    if (const Field field = object[name]; !field.is_empty()) field.refuse(reason);
  }
}

void refuse_unserved_fields(const Field& body) {
  refuse_unserved_sampling(body);
  refuse_unserved_sampling(body["options"]);
  refuse_unserved_grammars(body);
  refuse_unserved_reports(body);
  refuse_features(body, {"stop_regex"}, "is not served: send stop strings");
  refuse_features(body, {"max_length", "min_length"}, "is not served: max_tokens and min_tokens count the reply alone");
  refuse_features(body, {"lora", "lora_path", "lora_request", "adapters", "adapter_id"},
                  "is not served: give an adapter's name as the model");
  refuse_features(body, {"audio", "background"});
  for (const Field& modality : body["modalities"].items()) {
    if (modality.text() != "text") modality.expected("text");
  }
}

void refuse_unserved_chat_fields(const Field& body, std::string_view history) {
  refuse_unserved_inputs(body);
  for (const std::string_view other : {"messages", "input", "prompt", "contents"}) {
    if (other == history || body[other].is_empty()) continue;
    body[body[history] ? other : history].refuse(
        body[history] ? fmt::format("is not served here: the conversation belongs in {}", history)
                      : fmt::format("is missing: it holds the conversation here, and {} does not", other));
  }
  refuse_features(body, {"echo", "chat_template", "template", "raw", "documents", "reasoning_budget_message"});
  refuse_features(body, {"template_vars", "chat_template_args"}, "is not served: send chat_template_kwargs");
  refuse_features(body, {"response_prefix"}, "is not served: send the assistant's turn, and continue_final_message");
  refuse_features(body, {"functions", "function_call"}, "is not served: send tools and tool_choice");
  for (const char* key : {"separate_reasoning", "parse_tool_calls"}) {
    if (!body[key].boolean_or(true)) body[key].refuse("is not served, unless it is true");
  }
  refuse_features(body["output_config"], {"task_budget"});
  if (body["resumption"]["type"].text_or("disabled") != "disabled") body["resumption"].refuse("is not served");
}

void refuse_conversation_fields(const Field& body) {
  refuse_unserved_inputs(body);
  constexpr std::string_view kAdvice =
      "is not served in a raw completion, which has only prompt: use /v1/chat/completions";
  refuse_features(body,
                  {"messages", "input", "system", "system_prompt", "instructions", "template", "chat_template",
                   "documents", "tools", "functions"},
                  kAdvice);
  for (const char* key : {"thinking_budget", "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget",
                          "reasoning_budget_tokens"}) {
    if (body[key] && !body[key].equals(-1)) body[key].refuse(kAdvice);
  }
}

void refuse_several_choices(const Field& body) {
  refuse_features(body, {"return_routed_experts"}, "is not served here: /v1/chat/completions gives them with a choice");
  for (const std::string_view name : {"n", "best_of", "n_cmpl", "num_return_sequences"}) {
    refuse_unless_off(body, {name, 1, 1}, ": /v1/chat/completions gives several choices");
  }
}

}  // namespace lockstep
