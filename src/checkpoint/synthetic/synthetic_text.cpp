#include "checkpoint/synthetic/synthetic_text.h"

#include <fmt/core.h>

#include <array>
#include <vector>

namespace lockstep {
namespace {

constexpr std::array kAddedTokens = {"<|endoftext|>", "<|im_start|>",     "<|im_end|>",       "<tool_call>",
                                     "</tool_call>",  "<tool_response>",  "</tool_response>", "<think>",
                                     "</think>",      "<|vision_start|>", "<|vision_end|>",   "<|vision_pad|>",
                                     "<|image_pad|>", "<|video_pad|>"};

constexpr const char* kTokenizerPipeline = R"json("normalizer": {"type": "NFC"},
"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
  {"type": "Split", "pattern": {"Regex": " ?\\p{L}+|\\p{N}| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"},
   "behavior": "Isolated", "invert": false},
  {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false}]},
"post_processor": null,
"decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false})json";

constexpr const char* kSyntheticTemplate = R"jinja({%- macro text_of(parts) -%}
  {%- for part in parts -%}
    {{- part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' -}}
  {%- endfor -%}
{%- endmacro -%}
{%- if tools -%}
  {{- '<|im_start|>system\n' -}}
  {%- for tool in tools -%}{{- 'Tool: ' ~ tool.function | tojson ~ '\n' -}}{%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endif -%}
{%- for turn in messages -%}
  {%- set parts = turn.content or '' -%}
  {%- set text = parts if parts is string else text_of(parts) -%}
  {%- if turn.role == 'assistant' -%}
    {{- '<|im_start|>assistant\n<think>\n' ~ (turn.reasoning_content or '') ~ '\n</think>\n\n' ~ text -}}
    {%- for call in turn.tool_calls or [] -%}
      {{- '\n<tool_call>\n<function=' ~ call.function.name ~ '>\n' -}}
      {%- for name, value in call.function.arguments.items() -%}
        {{- '<parameter=' ~ name ~ '>\n' ~ (value if value is string else value | tojson) ~ '\n</parameter>\n' -}}
      {%- endfor -%}
      {{- '</function>\n</tool_call>' -}}
    {%- endfor -%}
  {%- elif turn.role == 'tool' -%}
    {{- '<|im_start|>user\n<tool_response>\n' ~ text ~ '\n</tool_response>' -}}
  {%- else -%}
    {{- '<|im_start|>' ~ turn.role ~ '\n' ~ text -}}
  {%- endif -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|im_start|>assistant\n<think>\n' ~ ('\n</think>\n\n' if enable_thinking is false else '') -}}
{%- endif -%})jinja";

// Byte-level BPE spells each byte as a visible character. These are JSON escapes.
std::vector<std::string> byte_spellings() {
  std::vector<std::string> spellings;
  int next_stand_in = 0x100;
  for (int byte = 0; byte <= UINT8_MAX; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    spellings.push_back(fmt::format("\\u{:04x}", visible ? byte : next_stand_in++));
  }
  return spellings;
}

// The bytes, then ever longer runs of small letters, with and without a space before them.
std::string bpe_model_json() {
  std::vector<std::string> tokens = byte_spellings();
  std::vector<std::string> stems = {tokens[' ']};
  for (char letter = 'a'; letter <= 'z'; ++letter) stems.emplace_back(1, letter);
  std::string merges;
  for (size_t stem = 0; tokens.size() < kSyntheticEndOfText; ++stem) {
    for (char letter = 'a'; letter <= 'z' && tokens.size() < kSyntheticEndOfText; ++letter) {
      merges += fmt::format(R"({}"{} {}")", merges.empty() ? "" : ",", stems[stem], letter);
      tokens.push_back(stems[stem] + letter);
      stems.push_back(tokens.back());
    }
  }
  std::string vocabulary;
  for (size_t id = 0; id < tokens.size(); ++id)
    vocabulary += fmt::format(R"({}"{}":{})", id > 0 ? "," : "", tokens[id], id);
  return fmt::format(R"({{"type": "BPE", "vocab": {{{}}}, "merges": [{}]}})", vocabulary, merges);
}

}  // namespace

void add_synthetic_text(CheckpointContents& contents) {
  std::string listed;
  std::string by_id;
  for (size_t i = 0; i < kAddedTokens.size(); ++i) {
    const std::string fields = fmt::format(
        R"("content": "{}", "special": {}, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false)",
        kAddedTokens.at(i), std::string_view(kAddedTokens.at(i)).starts_with("<|"));
    const char* comma = i > 0 ? ", " : "";
    listed += fmt::format(R"({}{{"id": {}, {}}})", comma, kSyntheticEndOfText + i, fields);
    by_id += fmt::format(R"({}"{}": {{{}}})", comma, kSyntheticEndOfText + i, fields);
  }
  contents.tokenizer = fmt::format(R"({{"version": "1.0", "added_tokens": [{}], {}, "model": {}}})", listed,
                                   kTokenizerPipeline, bpe_model_json());
  contents.tokenizer_config = fmt::format(
      R"({{"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "added_tokens_decoder": {{{}}}}})", by_id);
  contents.chat_template = kSyntheticTemplate;
  contents.generation_config =
      fmt::format(R"({{"do_sample": true, "temperature": 1.0, "top_k": 20, "top_p": 0.95, "eos_token_id": [{}, {}]}})",
                  kSyntheticEndOfText + 2, kSyntheticEndOfText);
}

}  // namespace lockstep
