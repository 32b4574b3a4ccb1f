#include "cli/habits.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "cli/command.h"

namespace lockstep {
namespace {

struct Habit {
  std::string_view words;
  std::string_view from;
  std::string_view advice;
};

constexpr std::array kHabits = std::to_array<Habit>({
    {"run", "Ollama", "Use `lockstep chat MODEL`, or `lockstep generate MODEL PROMPT`"},
    {"list, ls", "Ollama", "Use `lockstep models`"},
    {"show", "Ollama", "Use `lockstep info MODEL`"},
    {"help", "Ollama", "Use `lockstep --help`, or `lockstep COMMAND --help`"},
    {"-m, --model, --model-path", "llama.cpp, vLLM, SGLang", "Give the model without a flag: `lockstep serve MODEL`"},
    {"-hf, --hf-repo", "llama.cpp", "Give the hub's name without a flag: `lockstep serve OWNER/NAME`"},
    {"--revision", "vLLM", "Write it after the name: `OWNER/NAME@REVISION`"},
    {"--max-model-len, -c, --ctx-size, --context-length", "vLLM, llama.cpp, SGLang",
     "Use `--context`, which is for each reply"},
    {"--max-num-seqs, -np, --max-running-requests", "vLLM, llama.cpp, SGLang", "Use `--parallel`"},
    {"--served-model-name, -a, --alias", "vLLM, llama.cpp", "Use `--name`"},
    {"-ngl, --n-gpu-layers, --gpu-layers", "llama.cpp",
     "Leave it out: every layer runs on the GPU. `--backend cpu` runs none there"},
    {"--cpu-moe, --n-cpu-moe, --cpu-offload-gb", "llama.cpp, vLLM",
     "Leave it out: experts that do not fit stay in host memory by themselves"},
    {"--gpu-memory-utilization, --mem-fraction-static", "vLLM, SGLang",
     "Use `--gpu-memory-gib`, which takes GiB and not a share"},
    {"-tp, --tp-size, -sm, --split-mode, -ts, --tensor-split", "vLLM, SGLang, llama.cpp",
     "Use `--tp`, which gives each GPU an equal share"},
    {"--max-num-batched-tokens, -b, --batch-size, -ub, --ubatch-size", "vLLM, llama.cpp", "Use `--prompt-chunk`"},
    {"-t", "llama.cpp", "Use `--threads`"},
    {"-n, --n-predict", "llama.cpp",
     "Use `--max-tokens`, or `--max-tokens-cap` for a limit that requests cannot raise"},
    {"--temp", "llama.cpp", "Use `--temperature`"},
    {"--repeat-penalty", "llama.cpp", "Use `--repetition-penalty`"},
    {"--chat-template-file", "llama.cpp", "Use `--chat-template`"},
    {"--speculative-config, --draft-max", "vLLM, llama.cpp",
     "Leave it out: drafts are on. `--drafts N` fixes their number"},
    {"--jinja, -fa, --flash-attn, --enable-prefix-caching, --enable-auto-tool-choice, --tool-call-parser, "
     "--reasoning-parser, --metrics",
     "llama.cpp, vLLM", "Leave it out: that is always on"},
    {"--trust-remote-code, --dtype, --quantization", "vLLM",
     "Leave it out: the files say their format, and no code of theirs is run"},
});

// Letters added, dropped, changed, or swapped with the next.
size_t edits_between(std::string_view a, std::string_view b) {
  std::vector<std::vector<size_t>> edits(a.size() + 1, std::vector<size_t>(b.size() + 1));
  std::iota(edits[0].begin(), edits[0].end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    edits[i][0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      edits[i][j] =
          std::min({edits[i - 1][j] + 1, edits[i][j - 1] + 1, edits[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        edits[i][j] = std::min(edits[i][j], edits[i - 2][j - 2] + 1);
    }
  }
  return edits.back().back();
}

}  // namespace

std::string advice_on(std::string_view word, const std::vector<std::string>& known) {
  constexpr size_t kLongestWord = 64;
  std::string plain(word.substr(0, kLongestWord));
  std::ranges::replace(plain, '_', '-');
  for (const Habit& habit : kHabits) {
    if (std::ranges::count(split_list(habit.words), plain) > 0) return std::string(habit.advice);
  }
  const auto distance = [&](const std::string& name) {
    return plain.size() > 4 && name.starts_with(plain) ? 1 : edits_between(plain, name);
  };
  const auto nearest = std::ranges::min_element(known, {}, distance);
  if (nearest == known.end() || distance(*nearest) > std::clamp<size_t>(plain.size() / 3, 1, 3)) return {};
  return fmt::format("Did you mean `{}`?", *nearest);
}

std::string habits_table() {
  std::string table = "| If you type | As in | Here |\n|---|---|---|\n";
  for (const Habit& habit : kHabits) {
    std::string words;
    for (const std::string& word : split_list(habit.words))
      words += fmt::format("{}`{}`", words.empty() ? "" : ", ", word);
    table += fmt::format("| {} | {} | {} |\n", words, habit.from, habit.advice);
  }
  return table;
}

}  // namespace lockstep
