# Changes to XGrammar's source that take slow paths out of the grammars that src/text writes. They rest on one fact
# about those: a rule with a budget of characters is a single pattern, for the inside of a string, and no counted
# repetition is within one.
function(amend file old new)
  file(READ ${folder}/cpp/${file} text)
  string(FIND "${text}" "${old}" at)
  if(at EQUAL -1)
    message(FATAL_ERROR "XGrammar's ${file} no longer holds: ${old}")
  endif()
  string(REPLACE "${old}" "${new}" text "${text}")
  file(WRITE ${folder}/cpp/${file} "${text}")
endfunction()

# States are numbered across all rules, so one table of their flags serves. With a table a rule, compiling is cubic in
# an object's optional properties.
amend(earley_parser.h "fsm_state_flags_cache_[rule_id]" "fsm_state_flags_cache_[0]")
amend(earley_parser.cc "fsm_state_flags_cache_[rule_id]" "fsm_state_flags_cache_[0]")
amend(earley_parser.cc "fsm_state_flags_cache_(grammar->NumRules())" "fsm_state_flags_cache_(1)")

# A parser is made for each state, and looks through all rules for four kinds. The few that answer it are listed once.
amend(grammar_impl.h "bool has_token_edges = false;" "bool has_token_edges = false;\n  std::vector<int32_t> notable_rules;")
amend(grammar_functor.cc "result->optimized = true;" [[result->optimized = true;
    result->notable_rules.clear();
    for (int32_t id = 0, char_budgets = 0; id < result->NumRules(); ++id) {
      const auto& rule = result->GetRule(id);
      if ((rule.max_chars >= 0 && char_budgets++ == 0) || rule.max_tokens >= 0 || !rule.capture_name.empty() ||
          result->GetSuffixStopInfo(id) != nullptr) {
        result->notable_rules.push_back(id);
      }
    }]])
amend(earley_parser.cc "(int32_t i = 0; i < grammar_->NumRules(); ++i)" "(int32_t i : grammar_->notable_rules)")

# Near the end of a budget, every token that is too long is tried in the parser. Only one that may close the string, or
# that belongs to an escape or a tag, can pass.
amend(grammar_matcher.cc "tokens_to_check.push_back(index);" [[
      const std::string& bytes = vocab[index].second;
      const auto is_mark = [](char c) { return c == '"' || c == '\\' || c == '\n' || c == '<'; };
      if (bytes.size() == 1 || std::any_of(bytes.begin(), bytes.end(), is_mark)) tokens_to_check.push_back(index);]])
# Those that fail are tried again as whole tokens, which only a grammar that names tokens can take.
amend(grammar_matcher.cc "byte_rejected_tokens.push_back(index);"
      "if (grammar_->has_token_edges) byte_rejected_tokens.push_back(index);")

# One budget anywhere turns off the fast counting of short strings everywhere.
amend(grammar_functor.cc "!HasCharBudgetRules() && " "")
amend(compiled_grammar.cc "if (grammar->GetRule(rule_id).max_chars >= 0) {" "if (false) {")
amend(grammar_matcher.cc "!has_char_budget_rules_ && state.rule_start_pos"
      "state.char_budget_deadline < 0 && state.rule_start_pos")

# It also turns off the sharing of masks between equal rules, though a budget's own rule has the same masks for any size.
amend(grammar_compiler.cc "!has_char_budget_rules_ && rule_level_cache_"
      "(!has_char_budget_rules_ || grammar_->GetRule(init_rule_id_).max_chars >= 0) && rule_level_cache_")

# Each property's masks look through all the optional ones after it, which is quadratic. Two rules around it hide them.
amend(json_schema_converter.cc "  bool allow_additional = additional != nullptr;
  std::optional<int32_t> additional_pattern;" [[
  for (int wraps = properties.size() > 32 + required.size() ? 2 : 0; wraps > 0; --wraps) {
    for (size_t index = 0; index < properties.size(); ++index) {
      const std::string name = rule_name + "_wrap" + std::to_string(wraps) + "_" + std::to_string(index);
      property_patterns[index] = RuleRef(builder_.AddRuleWithHint(name, property_patterns[index]));
    }
  }
  bool allow_additional = additional != nullptr;
  std::optional<int32_t> additional_pattern;]])
