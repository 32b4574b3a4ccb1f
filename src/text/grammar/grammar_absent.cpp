// Stands in for the other grammar files in a build that could not get XGrammar.
#include "base/error.h"
#include "text/grammar/grammar.h"

namespace lockstep {
namespace {

[[noreturn]] void refuse_grammars() {
  fail("structured output is not served: XGrammar could not be downloaded when this server was built");
}

}  // namespace

struct GrammarCompiler::Parts {};
struct GrammarMatcher::Parts {};

GrammarCompiler::GrammarCompiler(const Tokenizer& /*tokenizer*/, int /*vocabulary*/, std::vector<Token> /*ends*/) {}
GrammarCompiler::GrammarCompiler(GrammarCompiler&&) noexcept = default;
GrammarCompiler& GrammarCompiler::operator=(GrammarCompiler&&) noexcept = default;
GrammarCompiler::~GrammarCompiler() = default;
std::shared_ptr<const Grammar> GrammarCompiler::compile(const GrammarSpec& /*spec*/) const { refuse_grammars(); }

GrammarMatcher::GrammarMatcher(std::shared_ptr<const Grammar> /*grammar*/) { refuse_grammars(); }
GrammarMatcher::GrammarMatcher(GrammarMatcher&&) noexcept = default;
GrammarMatcher& GrammarMatcher::operator=(GrammarMatcher&&) noexcept = default;
GrammarMatcher::~GrammarMatcher() = default;
bool GrammarMatcher::accept(Token /*token*/) { refuse_grammars(); }
void GrammarMatcher::rollback(int /*tokens*/) { refuse_grammars(); }
bool GrammarMatcher::may_end() const { refuse_grammars(); }
void GrammarMatcher::fill_mask(std::span<uint32_t> /*mask*/) { refuse_grammars(); }

}  // namespace lockstep
