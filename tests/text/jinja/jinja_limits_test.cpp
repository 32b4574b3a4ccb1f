// tests/text_reference compares output with jinja2. These tests cover the limits, which it does not have.
#include "text/jinja/operators.h"
#include "text/jinja/template.h"
#include "text/toy_text.h"

namespace lockstep {
namespace {

testing::AssertionResult template_stops(const std::string& source, std::string_view reason) {
  return is_refused([&] { static_cast<void>(jinja::Template(source).render({})); }, reason);
}

// Makes `n.x` from itself a thousand times over.
std::string grown(const std::string& expression) {
  return "{% set n = namespace(x='a') %}{% for i in range(1000) %}{% set n.x = " + expression + " %}{% endfor %}";
}

TEST(JinjaLimits, BoundWork) {
  EXPECT_TRUE(template_stops("{% for i in range(99999) %}{{ range(99999) | length }}{% endfor %}", "steps"));
}

TEST(JinjaLimits, CountWorkThatMakesNothing) {
  const auto render = [](const std::string& expression) {
    const std::string start = "{% set l = range(500) %}{% set s = 'a' * 99999 %}{% for i in range(100) %}";
    static_cast<void>(jinja::Template(start + "{% set x = " + expression + " %}{% endfor %}").render({}, 20000));
  };
  render("[l | length, l | first, l | last]");
  for (const char* costly : {"l | sum", "-1 in l", "l.count(1)", "'b' in s", "s.find('b')", "s | length", "s < s"}) {
    EXPECT_TRUE(is_refused([&] { render(costly); }, "steps")) << costly;
  }
}

TEST(JinjaLimits, BoundRecursion) {
  EXPECT_TRUE(template_stops("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recurses too deeply"));
  for (const char* opener : {"(", "[", "not ", "-"}) {
    EXPECT_TRUE(template_stops("{{ " + jinja::repeated(opener, 10000) + " }}", "nested more than"));
  }
  EXPECT_TRUE(template_stops(jinja::repeated("{% if 1 %}", 10000), "nested more than"));
  EXPECT_TRUE(template_stops("{{ 1" + jinja::repeated("+1", 10000) + " }}", "too long"));
  EXPECT_TRUE(template_stops(grown("[n.x]"), "nested more than"));
  EXPECT_TRUE(template_stops(grown("[n.x].count"), "nested more than"));
}

TEST(JinjaLimits, BoundSize) {
  EXPECT_TRUE(template_stops("{{ 'ab' * 999999999999 }}", "larger than"));
  EXPECT_TRUE(template_stops("{{ [1] * 999999999999 }}", "larger than"));
  EXPECT_TRUE(template_stops(grown("[n.x, n.x]"), "larger than"));
  EXPECT_TRUE(template_stops("{{ 9 ** 999999999999 }}", "64 bits"));
}

TEST(JinjaLimits, LetANamespaceHoldItself) {
  EXPECT_EQ(jinja::Template("{% set n = namespace() %}{% set n.x = [n] %}{{ n.x }}").render({}), "[<Namespace>]");
}

}  // namespace
}  // namespace lockstep
