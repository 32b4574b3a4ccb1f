#include "text/grammar/grammar_fixture.h"

namespace lockstep {
namespace {

TEST_F(Grammars, RegexAndChoices) {
  expect({Answer::kRegex, R"(^\d{3}-[a-c.]+$|é.)"}, {"123-a.b", "é\""}, {"123-", "123-d", "é\n", ""});
  expect({Answer::kChoices, "", {"yes", "yes \"or\"\nno", "猫"}}, {"yes", "yes \"or\"\nno", "猫"}, {"ye", "yes ", ""});
  expect({Answer::kRegex, "(?i)a(?=b)[^x]{1,2}(?<!c)"}, {"AB", "abd"}, {"ac", "abc", "abX"});
}

TEST_F(Grammars, NestedRepetitionsAreCounted) {
  expect({Answer::kRegex, R"((\S+\s*){1,3})"}, {"a", "abcd  ef\ng "}, {"a b c d", " a"});
  expect({Answer::kRegex, R"((.{0,3}\n?){1,2})"}, {"", "abcdef", "a\nbcd\n"}, {"abcdefg", "a\nbcde", "\n\na"});
  expect({Answer::kRegex, R"((a{1,3}b?){2,4}c)"}, {"aac", "aaaaaaaaaaaac", "abaaaabac"}, {"ac", "abaaaababac"});
  const std::string line(80, 'a');
  expect({Answer::kRegex, R"((.{0,80}\n?){1,50})"}, {line + "\n" + line + line}, {std::string(51, '\n')});
  expect({Answer::kRegex, R"((\S+\s*){1,1000})"}, {numbered(300, "{}")}, {" a"});
}

TEST_F(Grammars, Gbnf) {
  expect({Answer::kGbnf, R"(root ::= "yes" | "no")"}, {"yes", "no"}, {"", "yes no"});
  expect({Answer::kGbnf,
          "root ::= sum \"\\n\"? # the end\nsum ::= term (\n \"+\" term)*\n"
          "term ::= [0-9]{1,2} | \"(\" sum \")\" | [^\\x00-\\x7F]"},
         {"1", "(1+(22+猫))+3\n"}, {"(1", "1)", "123", "1+"});
}

TEST_F(Grammars, RefuseWhatIsMalformedOrTooLarge) {
  EXPECT_THAT(refusal({Answer::kChoices}), testing::HasSubstr("`choices`"));
  for (const std::string& pattern : Texts{"[a", R"((a)\1)", std::string(5000, '('), "a" + std::string(9000, '*'),
                                          "((a{1000}){1000}){1000}", "(?!.*a.{30}$).*", "a(?=b)"}) {
    EXPECT_THAT(refusal({Answer::kRegex, pattern}), testing::HasSubstr("`regex` cannot be enforced")) << pattern;
  }
  for (const auto& [source, reason] :
       std::vector<std::pair<std::string, std::string>>{{"root ::= a", "a is not defined"},
                                                        {R"(a ::= "a")", "root is not defined"},
                                                        {R"(root ::= "a" root)", "never ends"},
                                                        {R"(root ::= root "a" | "a")", "left-recursive"},
                                                        {R"(root ::= "a)", "ends too soon"}}) {
    EXPECT_THAT(refusal({Answer::kGbnf, source}), testing::HasSubstr(reason)) << source;
  }
}

}  // namespace
}  // namespace lockstep
