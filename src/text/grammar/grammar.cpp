// The only file that calls XGrammar.
#include "text/grammar/grammar.h"

#include <pthread.h>
#include <xgrammar/compiler.h>
#include <xgrammar/matcher.h>

#include <algorithm>
#include <functional>
#include <future>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/workers.h"
#include "text/grammar/grammar_reply.h"
#include "text/grammar/grammar_rules.h"

namespace lockstep {

struct Grammar {
  xgrammar::CompiledGrammar compiled;
  std::vector<Token> end_tokens;
};

namespace grammar {
namespace {

constexpr size_t kKeptGrammarBytes = size_t{256} << 20;

// XGrammar warns of what it leaves unenforced, and goes on. Here is its last warning on this thread.
std::string& last_warning() {
  thread_local std::string warning;
  return warning;
}

// Runs `translate`, and turns XGrammar's warnings and exceptions into Errors.
template <typename Translate>
auto in_full(Translate translate) {
  last_warning().clear();
  try {
    auto result = translate();
    if (last_warning().empty()) return result;
  } catch (const std::exception& error) {
    last_warning() = error.what();
  }
  const std::string& reason = last_warning();
  throw Error(reason.substr(0, std::min(reason.find('\n'), reason.find("; ignoring"))));
}

// XGrammar recurses once for each link of a chain of references, which a request can make long enough
// to overflow an ordinary stack. Only the pages that are touched cost memory.
void run_on_deep_stack(std::function<void()> work) {
  constexpr size_t kStackBytes = size_t{512} << 20;
  using Task = std::packaged_task<void()>;
  Task task(std::move(work));
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  pthread_t thread{};
  const auto start = [](void* erased) -> void* {
    (*static_cast<Task*>(erased))();
    return nullptr;
  };
  const int status = pthread_create(&thread, &attributes, start, &task);
  pthread_attr_destroy(&attributes);
  if (status != 0) throw std::system_error(status, std::generic_category(), "starting a thread for a grammar");
  pthread_join(thread, nullptr);
  task.get_future().get();
}

std::string cache_key(const GrammarSpec& spec) {
  std::string key = fmt::format("{} {} {} {} {} ", static_cast<int>(spec.answer), static_cast<int>(spec.call_form),
                                spec.call_required, spec.single_call, spec.choices.size());
  const auto add = [&](std::string_view text) { key += fmt::format("{}:{}", text.size(), text); };
  add(spec.source);
  for (const std::string& choice : spec.choices) add(choice);
  for (const CallRule& rule : spec.calls) {
    add(rule.tool.name);
    add(rule.strict ? "strict " + rule.tool.parameters : "");
  }
  return key;
}

// The grammars used last, within kKeptGrammarBytes.
class RecentGrammars {
 public:
  std::shared_ptr<const Grammar> find(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(entries_, key, &Entry::key);
    if (found == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found);
    return found->grammar;
  }

  void keep(const std::string& key, const std::shared_ptr<const Grammar>& grammar) {
    const std::scoped_lock lock(mutex_);
    entries_.push_front({key, grammar, key.size() + grammar->compiled.MemorySizeBytes()});
    for (size_bytes_ += entries_.front().size_bytes; size_bytes_ > kKeptGrammarBytes; entries_.pop_back()) {
      size_bytes_ -= entries_.back().size_bytes;
    }
  }

 private:
  struct Entry {
    std::string key;
    std::shared_ptr<const Grammar> grammar;
    size_t size_bytes;
  };
  std::mutex mutex_;
  std::list<Entry> entries_;
  size_t size_bytes_ = 0;
};

// XGrammar lets overlong UTF-8 and surrogates through. Each would become several U+FFFD, which no schema counted.
bool is_ill_formed(unsigned char before, unsigned char byte) {
  return byte == 0xC0 || byte == 0xC1 || byte > 0xF4 || (before == 0xE0 && byte < 0xA0) ||
         (before == 0xED && byte > 0x9F) || (before == 0xF0 && byte < 0x90) || (before == 0xF4 && byte > 0x8F);
}

bool is_ill_formed(std::string_view text) {
  char before = 0;
  return std::ranges::any_of(text, [&](char byte) { return is_ill_formed(std::exchange(before, byte), byte); });
}

xgrammar::GrammarCompiler make_compiler(const Tokenizer& tokenizer, int vocabulary, const std::vector<Token>& ends) {
  std::vector<std::string> texts(vocabulary);  // a token with no text is never allowed
  for (Token token = 0; token < vocabulary; ++token) {
    if (token >= tokenizer.size() || tokenizer.is_special(token) || is_ill_formed(tokenizer.bytes(token))) continue;
    texts[token] = tokenizer.bytes(token);
  }
  const int threads = std::clamp(usable_cores() / 2, 1, 8);
  return {xgrammar::TokenizerInfo(texts, xgrammar::VocabType::RAW, vocabulary, ends), threads, true,
          static_cast<int64_t>(kKeptGrammarBytes)};
}

}  // namespace

std::string xgrammar_json_rules(const std::string& schema) {
  return in_full(
      [&] { return xgrammar::Grammar::FromJSONSchema(schema, false, std::nullopt, std::nullopt, false).ToString(); });
}

}  // namespace grammar

struct GrammarCompiler::Parts {
  const Tokenizer* tokenizer;
  int vocabulary;
  std::vector<Token> end_tokens;
  std::mutex starting;
  std::optional<xgrammar::GrammarCompiler> compiler;
  grammar::RecentGrammars recent;

  xgrammar::GrammarCompiler started() {
    const std::scoped_lock lock(starting);
    if (!compiler) compiler = grammar::make_compiler(*tokenizer, vocabulary, end_tokens);
    return *compiler;
  }
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, int vocabulary, std::vector<Token> end_tokens)
    : parts_(new Parts{&tokenizer, vocabulary, std::move(end_tokens)}) {}
GrammarCompiler::GrammarCompiler(GrammarCompiler&&) noexcept = default;
GrammarCompiler& GrammarCompiler::operator=(GrammarCompiler&&) noexcept = default;
GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::compile(const GrammarSpec& spec) const {
  const std::string key = grammar::cache_key(spec);
  if (auto kept = parts_->recent.find(key)) return kept;
  if (parts_->end_tokens.empty()) fail("structured output needs an end token, and this checkpoint names none");
  std::shared_ptr<const Grammar> made;
  grammar::run_on_deep_stack([&] {
    const std::string structure = grammar::reply_structure(spec);
    try {
      made = std::make_shared<Grammar>(Grammar{
          grammar::in_full([&] { return parts_->started().CompileStructuralTag(structure); }), parts_->end_tokens});
    } catch (const Error& error) {
      fail("{} cannot be enforced: {}", spec.answer == GrammarSpec::Answer::kRegex ? "`regex`" : "the grammar",
           error.what());
    }
  });
  std::vector<uint32_t> first(ceil_div(parts_->vocabulary, 32));
  GrammarMatcher(made).fill_mask(first);
  if (std::ranges::count(first, 0U) == std::ssize(first)) fail("the grammar cannot be enforced: no answer fits it");
  parts_->recent.keep(key, made);
  return made;
}

struct GrammarMatcher::Parts {
  std::shared_ptr<const Grammar> grammar;
  xgrammar::GrammarMatcher matcher;
  std::string last_bytes = " ";  // of each accepted token, after one for the start

  [[nodiscard]] const std::vector<std::string>& texts() const {
    return grammar->compiled.GetTokenizerInfo().GetDecodedVocab();
  }
  [[nodiscard]] bool joins(const std::string& text) const {
    return !text.empty() && !grammar::is_ill_formed(last_bytes.back(), text[0]);
  }
};

GrammarMatcher::GrammarMatcher(std::shared_ptr<const Grammar> grammar) {
  xgrammar::GrammarMatcher matcher(grammar->compiled);
  parts_ = std::make_unique<Parts>(Parts{std::move(grammar), std::move(matcher)});
}
GrammarMatcher::GrammarMatcher(GrammarMatcher&&) noexcept = default;
GrammarMatcher& GrammarMatcher::operator=(GrammarMatcher&&) noexcept = default;
GrammarMatcher::~GrammarMatcher() = default;

bool GrammarMatcher::accept(Token token) {
  const std::vector<Token>& ends = parts_->grammar->end_tokens;
  const std::vector<std::string>& texts = parts_->texts();
  if (static_cast<size_t>(token) >= texts.size() || std::ranges::find(ends, token) != ends.end()) return false;
  if (!parts_->joins(texts[token]) || !parts_->matcher.AcceptToken(token)) return false;
  parts_->last_bytes += texts[token].back();
  return true;
}

void GrammarMatcher::rollback(int tokens) {
  if (tokens == 0) return;
  parts_->matcher.Rollback(tokens);
  parts_->last_bytes.resize(parts_->last_bytes.size() - tokens);
}

bool GrammarMatcher::may_end() const { return parts_->matcher.IsCompleted(); }

void GrammarMatcher::fill_mask(std::span<uint32_t> mask) {
  int64_t words = std::ssize(mask);
  DLTensor tensor{mask.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, nullptr, 0};
  parts_->matcher.FillNextTokenBitmask(&tensor);
  if (std::string_view("\xE0\xED\xF0\xF4").find(parts_->last_bytes.back()) == std::string_view::npos) return;
  const std::vector<std::string>& texts = parts_->texts();
  for (size_t token = 0; token < texts.size(); ++token) {
    if (!texts[token].empty() && !parts_->joins(texts[token])) mask[token / 32] &= ~(1U << (token % 32));
  }
}

}  // namespace lockstep

// XGrammar is built to leave these two to its user.
// NOLINTBEGIN(readability-identifier-naming,misc-use-internal-linkage)
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  throw lockstep::Error(message);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/, const std::string& message) {
  lockstep::grammar::last_warning() = message;
}

}  // namespace xgrammar
// NOLINTEND(readability-identifier-naming,misc-use-internal-linkage)
