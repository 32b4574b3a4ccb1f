// Runs grammars for tools/grammars/engines.py. The first line of JSON gives a tokenizer. Each later one gives a schema,
// texts to try and a number of random walks, and is answered by a line.
#include <bit>
#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>

#include "base/error.h"
#include "text/grammar/grammar.h"

namespace lockstep {
namespace {

using nlohmann::json;

class Probe {
 public:
  explicit Probe(const json& question)
      : tokenizer_(question["tokenizer"].get<std::string>(), ""),
        end_(tokenizer_.find(question["end"].get<std::string>()).value()),
        compiler_(tokenizer_, tokenizer_.size(), {end_}),
        mask_(ceil_div(tokenizer_.size(), 32)) {}

  json answer(const json& question) {
    std::shared_ptr<const Grammar> compiled;
    try {
      compiled = compiler_.compile({GrammarSpec::Answer::kJsonSchema, question["schema"].get<std::string>()});
    } catch (const Error& error) {
      return {{"refusal", error.what()}};
    }
    std::vector<std::string> finished;
    for (int walk = 0; walk < question["walks"].get<int>(); ++walk) {
      const auto text = random_reply(GrammarMatcher(compiled), question["longest"], question["closers"]);
      if (text) finished.push_back(*text);
    }
    std::vector<bool> passed;
    std::vector<double> seconds;
    for (const json& text : question["texts"]) passed.push_back(passes(GrammarMatcher(compiled), text, seconds));
    return {{"passed", passed}, {"finished", finished}, {"mask_seconds", seconds}};
  }

 private:
  [[nodiscard]] bool allows(Token token) const { return (mask_[token / 32] >> (token % 32) & 1U) != 0; }

  bool passes(GrammarMatcher matcher, const std::string& text, std::vector<double>& seconds) {
    std::vector<Token> tokens = tokenizer_.encode(text);
    tokens.push_back(end_);
    for (const Token token : tokens) {
      const auto start = std::chrono::steady_clock::now();
      matcher.fill_mask(mask_);
      seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
      if (token != end_ && matcher.accept(token) != allows(token)) fail("a mask and a step disagree in {}", text);
      if (!allows(token)) return false;
    }
    return true;
  }

  std::optional<Token> any_allowed() {
    size_t count = 0;
    for (const uint32_t word : mask_) count += std::popcount(word);
    if (count == 0) return std::nullopt;
    size_t left = random_() % count;
    Token token = 0;
    for (; std::cmp_less_equal(std::popcount(mask_[token / 32]), left); token += 32) {
      left -= std::popcount(mask_[token / 32]);
    }
    while (!allows(token) || left-- > 0) ++token;
    return token;
  }

  std::optional<std::string> random_reply(GrammarMatcher matcher, int longest, const std::string& closers) {
    std::string text;
    for (int step = 0; step < longest; ++step) {
      matcher.fill_mask(mask_);
      std::vector<Token> closing = {end_};
      for (const char closer : closers) closing.push_back(tokenizer_.find({&closer, 1}).value());
      std::erase_if(closing, [&](Token token) { return !allows(token); });
      const bool closes = random_() % 2 == 0 && !closing.empty();
      const std::optional<Token> token = closes ? closing[random_() % closing.size()] : any_allowed();
      if (token == end_) return text;
      if (!token || !matcher.accept(*token)) fail("no token can follow {}", valid_utf8(text));
      text += tokenizer_.bytes(*token);
    }
    return std::nullopt;
  }

  Tokenizer tokenizer_;
  Token end_;
  GrammarCompiler compiler_;
  std::vector<uint32_t> mask_;
  std::mt19937 random_{1};
};

}  // namespace
}  // namespace lockstep

int main() {
  try {
    std::optional<lockstep::Probe> probe;
    for (std::string line; std::getline(std::cin, line);) {
      const auto question = nlohmann::json::parse(line);
      std::cout << (probe ? probe->answer(question).dump() : "{}") << '\n' << std::flush;
      if (!probe) probe.emplace(question);
    }
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
