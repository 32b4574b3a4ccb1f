// Recursive descent, with Jinja's precedence.
#include <algorithm>
#include <charconv>
#include <utility>

#include "base/error.h"
#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace lockstep::jinja {
namespace {

constexpr int kMostNesting = 64;
constexpr int kMostTreeHeight = 256;

class Parser {
 public:
  explicit Parser(std::string_view source) : lexemes_(read_lexemes(source)) {}

  Node run() {
    Node root = block({});
    if (peek().kind != Lexeme::Kind::kEnd) unexpected("the end of the template");
    return root;
  }

 private:
  using Kind = Node::Kind;
  using Symbols = std::initializer_list<std::string_view>;

  [[nodiscard]] const Lexeme& peek(size_t ahead = 0) const {
    return lexemes_[std::min(next_ + ahead, lexemes_.size() - 1)];
  }
  [[nodiscard]] bool at(Symbols symbols, size_t ahead = 0) const {
    return peek(ahead).kind == Lexeme::Kind::kSymbol && std::ranges::count(symbols, peek(ahead).text) > 0;
  }
  [[nodiscard]] bool at_name() const { return peek().kind == Lexeme::Kind::kSymbol && is_name_start(peek().text[0]); }
  const std::string& take() { return lexemes_[next_++].text; }

  bool accept(std::string_view symbol) {
    if (!at({symbol})) return false;
    ++next_;
    return true;
  }

  void expect(std::string_view symbol) {
    if (!accept(symbol)) unexpected(symbol);
  }

  const std::string& name() {
    if (!at_name()) unexpected("a name");
    return take();
  }

  [[noreturn]] void unexpected(std::string_view expected) const {
    fail("line {}: expected {}, found {}", peek().line, expected, peek().text);
  }

  void adopt(Node& parent, Node child) const {
    parent.height = std::max(parent.height, child.height + 1);
    if (parent.height > kMostTreeHeight) fail("line {}: an expression is too long", peek().line);
    parent.children.push_back(std::move(child));
  }

  template <typename... Children>
  Node make(Kind kind, std::string_view node_name = {}, Children... children) const {
    Node node{.kind = kind, .name = std::string(node_name), .line = peek().line};
    (adopt(node, std::move(children)), ...);
    return node;
  }

  static Node literal(Value value = {}) { return {.value = std::move(value)}; }

  // Every cycle of rules goes through here, so that no template can exhaust the stack.
  Node nested(Node (Parser::*rule)()) {
    if (++nesting_ > kMostNesting) fail("line {}: the template is nested more than {} deep", peek().line, kMostNesting);
    Node node = (this->*rule)();
    --nesting_;
    return node;
  }

  // Reads statements, and stops before the first word of a tag that is one of `ends`.
  Node block(Symbols ends) {
    Node node = make(Kind::kBlock);
    while (peek().kind != Lexeme::Kind::kEnd) {
      if (peek().kind == Lexeme::Kind::kData) {
        adopt(node, make(Kind::kOutput, {}, literal(take())));
      } else if (accept("{{")) {
        adopt(node, make(Kind::kOutput, {}, tuple(&Parser::expression)));
        expect("}}");
      } else {
        expect("{%");
        if (at(ends)) break;
        adopt(node, nested(&Parser::statement));
        expect("%}");
      }
    }
    return node;
  }

  Node body(Symbols ends) {
    expect("%}");
    return block(ends);
  }

  Node body_until(std::string_view end) {
    Node node = body({end});
    expect(end);
    return node;
  }

  Node statement() {
    if (accept("if")) return if_statement();
    if (accept("for")) return for_statement();
    if (accept("set")) return set_statement();
    if (accept("macro")) return macro_statement();
    if (accept("with")) return with_statement();
    if (accept("filter")) return make(Kind::kOutput, {}, filtered_capture("endfilter", true));
    if (accept("generation")) return make(Kind::kScope, {}, body_until("endgeneration"));
    if (loops_ > 0 && at({"break", "continue"})) return make(take() == "break" ? Kind::kBreak : Kind::kContinue);
    unexpected("a statement");
  }

  Node if_statement() {
    Node node = make(Kind::kIf, {}, expression());
    adopt(node, body({"elif", "else", "endif"}));
    adopt(node, accept("elif") ? nested(&Parser::if_statement) : else_block("endif"));
    return node;
  }

  Node else_block(std::string_view end) {
    if (accept("else")) return body_until(end);
    expect(end);
    return make(Kind::kBlock);
  }

  Node for_statement() {
    Node node = make(Kind::kFor, {}, tuple(&Parser::target));
    expect("in");
    adopt(node, tuple(&Parser::disjunction));
    adopt(node, accept("if") ? expression() : literal(true));
    ++loops_;
    adopt(node, body({"else", "endfor"}));
    --loops_;
    adopt(node, else_block("endfor"));
    return node;
  }

  Node set_statement() {
    Node node = make(Kind::kSet, {}, tuple(&Parser::target));
    adopt(node, accept("=") ? tuple(&Parser::expression) : filtered_capture("endset", false));
    return node;
  }

  // Filters that stand before a block, and apply to its output.
  Node filtered_capture(std::string_view end, bool starts_with_filter) {
    std::vector<Node> filters;
    if (starts_with_filter) filters.push_back(filter(literal()));
    while (accept("|")) filters.push_back(filter(literal()));
    Node value = make(Kind::kCapture, {}, detached_body(end));
    for (Node& outer : filters) {
      adopt(outer, std::move(value));
      std::swap(outer.children.front(), outer.children.back());
      outer.children.pop_back();
      value = std::move(outer);
    }
    return value;
  }

  // A body that no enclosing loop can be left from.
  Node detached_body(std::string_view end) {
    const int loops = std::exchange(loops_, 0);
    Node node = body_until(end);
    loops_ = loops;
    return node;
  }

  Node macro_statement() {
    Node node = make(Kind::kMacro, name(), literal());
    expect("(");
    items_until(")", [&] {
      const std::string& parameter = name();
      adopt(node, make(Kind::kNamed, parameter, accept("=") ? expression() : literal(Value::undefined(parameter))));
    });
    node.children.front() = detached_body("endmacro");
    return node;
  }

  Node with_statement() {
    Node node = make(Kind::kScope);
    while (at_name()) {
      adopt(node, set_statement_of_one());
      if (!accept(",")) break;
    }
    adopt(node, body_until("endwith"));
    return node;
  }

  Node set_statement_of_one() {
    Node node = make(Kind::kSet, {}, target());
    expect("=");
    adopt(node, expression());
    return node;
  }

  Node target() {
    if (accept("(")) {
      Node node = make(Kind::kTuple);
      items_until(")", [&] { adopt(node, nested(&Parser::target)); });
      return node;
    }
    Node node = make(Kind::kVariable, name());
    if (accept(".")) return make(Kind::kAttribute, name(), std::move(node));
    return node;
  }

  // One item, or several with commas and no brackets.
  Node tuple(Node (Parser::*item)()) {
    Node first = (this->*item)();
    if (!at({","})) return first;
    Node node = make(Kind::kTuple, {}, std::move(first));
    while (accept(",") && !at({")", "%}", "}}", "in", "="})) adopt(node, (this->*item)());
    return node;
  }

  void items_until(std::string_view closer, const std::function<void()>& read_item) {
    while (!at({closer})) {
      read_item();
      if (!accept(",")) break;
    }
    expect(closer);
  }

  Node expression() { return nested(&Parser::choice); }

  Node choice() {
    Node node = disjunction();
    while (accept("if")) {
      node = make(Kind::kChoice, {}, disjunction(), std::move(node));
      adopt(node, accept("else") ? expression() : literal());
    }
    return node;
  }

  Node chain(Kind kind, Symbols symbols, Node (Parser::*operand)()) {
    Node node = (this->*operand)();
    while (at(symbols)) {
      node = make(kind, take(), std::move(node));
      adopt(node, (this->*operand)());
    }
    return node;
  }

  Node disjunction() { return chain(Kind::kOr, {"or"}, &Parser::conjunction); }
  Node conjunction() { return chain(Kind::kAnd, {"and"}, &Parser::negation); }
  Node negation() { return accept("not") ? make(Kind::kNot, {}, nested(&Parser::negation)) : comparison(); }
  Node sum() { return chain(Kind::kOperator, {"+", "-"}, &Parser::concatenation); }
  Node concatenation() { return chain(Kind::kOperator, {"~"}, &Parser::product); }
  Node product() { return chain(Kind::kOperator, {"*", "/", "//", "%"}, &Parser::power); }
  Node power() { return chain(Kind::kOperator, {"**"}, &Parser::filtered); }

  [[nodiscard]] bool at_comparison() const {
    return at({"==", "!=", "<", "<=", ">", ">=", "in"}) || (at({"not"}) && at({"in"}, 1));
  }

  Node comparison() {
    Node first = sum();
    if (!at_comparison()) return first;
    Node node = make(Kind::kCompare, {}, std::move(first));
    while (at_comparison()) {
      const std::string symbol = accept("not") ? "not " + take() : take();
      adopt(node, make(Kind::kNamed, symbol, sum()));
    }
    return node;
  }

  Node filtered() {
    Node node = signed_value();
    while (at({"|", "is"})) node = take() == "|" ? filter(std::move(node)) : test(std::move(node));
    return node;
  }

  Node signed_value() {
    if (!at({"-", "+"})) return postfix();
    Node sign = literal(int64_t{take() == "-" ? -1 : 1});
    return make(Kind::kOperator, "*", std::move(sign), nested(&Parser::signed_value));
  }

  Node filter(Node value) {
    Node node = make(Kind::kFilter, name(), std::move(value));
    if (accept("(")) arguments(node);
    return node;
  }

  Node test(Node value) {
    const bool negated = accept("not");
    Node node = make(Kind::kTest, name(), std::move(value));
    if (accept("(")) {
      arguments(node);
    } else if (peek().kind == Lexeme::Kind::kString || peek().kind == Lexeme::Kind::kNumber || at({"[", "{"}) ||
               (at_name() && !at({"and", "or", "else", "if"}))) {
      adopt(node, postfix());
    }
    if (negated) return make(Kind::kNot, {}, std::move(node));
    return node;
  }

  void arguments(Node& call) {
    items_until(")", [&] {
      if (!at({"="}, 1)) return adopt(call, expression());
      const std::string& keyword = name();
      expect("=");
      adopt(call, make(Kind::kNamed, keyword, expression()));
    });
  }

  Node postfix() {
    Node node = primary();
    while (true) {
      if (accept("(")) {
        node = make(Kind::kCall, {}, std::move(node));
        arguments(node);
      } else if (accept("[")) {
        node = subscript(std::move(node));
      } else if (!accept(".")) {
        return node;
      } else if (peek().kind == Lexeme::Kind::kNumber) {
        node = make(Kind::kItem, {}, std::move(node), number());
      } else {
        node = make(Kind::kAttribute, name(), std::move(node));
      }
    }
  }

  Node subscript(Node object) {
    const auto bound = [&] { return at({":", "]"}) ? literal() : expression(); };
    Node node = make(Kind::kItem, {}, std::move(object), bound());
    if (accept(":")) {
      node.kind = Kind::kSlice;
      adopt(node, bound());
      adopt(node, accept(":") ? bound() : literal());
    }
    expect("]");
    return node;
  }

  Node number() {
    const std::string_view text = take();
    int64_t integer = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), integer);
    if (error == std::errc() && end == text.end()) return literal(integer);
    double real = 0;
    std::from_chars(text.begin(), text.end(), real);
    return literal(real);
  }

  Node primary() {
    if (peek().kind == Lexeme::Kind::kNumber) return number();
    if (peek().kind == Lexeme::Kind::kString) {
      std::string text;
      while (peek().kind == Lexeme::Kind::kString) text += take();
      return literal(std::move(text));
    }
    if (accept("true") || accept("True")) return literal(true);
    if (accept("false") || accept("False")) return literal(false);
    if (accept("none") || accept("None")) return literal(Value::none());
    if (at_name()) return make(Kind::kVariable, take());
    if (accept("(")) {
      Node node = at({")"}) ? make(Kind::kTuple) : tuple(&Parser::expression);
      expect(")");
      return node;
    }
    if (!at({"[", "{"})) unexpected("a value");
    const bool is_dict = take() == "{";
    Node node = make(is_dict ? Kind::kDict : Kind::kList);
    items_until(is_dict ? "}" : "]", [&] {
      adopt(node, expression());
      if (!is_dict) return;
      expect(":");
      adopt(node, expression());
    });
    return node;
  }

  std::vector<Lexeme> lexemes_;
  size_t next_ = 0;
  int nesting_ = 0;
  int loops_ = 0;
};

}  // namespace

Node parse_template(std::string_view source) { return Parser(source).run(); }

}  // namespace lockstep::jinja
