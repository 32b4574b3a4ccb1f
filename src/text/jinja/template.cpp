#include "text/jinja/template.h"

#include <span>
#include <utility>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

namespace lockstep::jinja {
namespace {

constexpr int kMostRecursion = 400;

struct Scope {
  std::shared_ptr<Scope> outer;
  std::map<std::string_view, Value> variables;  // the names belong to the tree
};

class Renderer {
 public:
  explicit Renderer(const Dict& variables) : given_(variables) {
    scope_->variables["namespace"] = Value::function([this](const Arguments& arguments) {
      return namespaces_.emplace_back(dict_of(arguments), Value::Kind::kNamespace);
    });
  }
  Renderer(const Renderer&) = delete;
  Renderer& operator=(const Renderer&) = delete;
  // Namespaces are the only values that can form cycles.
  ~Renderer() {
    for (const Value& value : namespaces_) value.clear_if_namespace();
  }

  std::string run(const Node& root) {
    try {
      execute(root);
    } catch (const Error& error) {
      fail("line {}: {}", line_, error.what());
    }
    return std::move(output_);
  }

 private:
  using Kind = Node::Kind;
  enum class Flow { kNext, kBreak, kContinue };

  // An Error ends the whole rendering, so nothing here needs undoing when one is thrown.
  void enter(const Node& node) {
    if (++recursion_ > kMostRecursion) fail("the template recurses too deeply");
    spend(1);
    if (node.line > 0) line_ = node.line;
  }

  template <typename Action>
  auto in_scope(std::shared_ptr<Scope> outer, Action action) {
    auto previous = std::exchange(scope_, std::make_shared<Scope>(Scope{std::move(outer)}));
    auto result = action();
    scope_ = std::move(previous);
    return result;
  }

  Flow execute(const Node& node) {
    enter(node);
    const Flow flow = execute_kind(node);
    --recursion_;
    return flow;
  }

  Flow execute_kind(const Node& node) {
    switch (node.kind) {
      case Kind::kScope:
        return in_scope(scope_, [&] { return execute_children(node); });
      case Kind::kOutput:
        write(evaluate(node.children[0]).text());
        return Flow::kNext;
      case Kind::kIf:
        return execute(node.children[evaluate(node.children[0]).truth() ? 1 : 2]);
      case Kind::kFor:
        return execute_loop(node);
      case Kind::kSet:
        assign(node.children[0], evaluate(node.children[1]));
        return Flow::kNext;
      case Kind::kMacro:
        define_macro(node);
        return Flow::kNext;
      case Kind::kBreak:
        return Flow::kBreak;
      case Kind::kContinue:
        return Flow::kContinue;
      default:
        return execute_children(node);
    }
  }

  Flow execute_children(const Node& node) {
    for (const Node& child : node.children) {
      if (const Flow flow = execute(child); flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

  void write(std::string_view text) {
    spend_on_bytes(text.size());
    check_size(output_.size() + text.size());
    output_ += text;
  }

  std::string capture(const Node& block) {
    std::string outer = std::exchange(output_, {});
    execute(block);
    return std::exchange(output_, std::move(outer));
  }

  void assign(const Node& target, const Value& value) {
    if (target.kind == Kind::kVariable) {
      scope_->variables[target.name] = value;
    } else if (target.kind == Kind::kAttribute) {
      evaluate(target.children[0]).namespace_members().set(target.name, value);
    } else {
      const List items = value.elements();
      if (items.size() != target.children.size()) {
        fail("expected {} values to unpack, found {}", target.children.size(), items.size());
      }
      for (size_t i = 0; i < items.size(); ++i) assign(target.children[i], items[i]);
    }
  }

  Flow execute_loop(const Node& node) {
    const Node& target = node.children[0];
    List items = evaluate(node.children[1]).elements();
    std::erase_if(items, [&](const Value& item) {
      return in_scope(scope_, [&] {
        assign(target, item);
        return !evaluate(node.children[2]).truth();
      });
    });
    if (items.empty()) return in_scope(scope_, [&] { return execute(node.children[4]); });

    // One `loop` serves every turn, as in Jinja.
    const Value loop = namespaces_.emplace_back(Dict(), Value::Kind::kNamespace);
    spend(kLoopSteps);
    for (int64_t index = 0; index < std::ssize(items); ++index) {
      describe_turn(loop.namespace_members(), items, index);
      const Flow flow = in_scope(scope_, [&] {
        assign(target, items[index]);
        scope_->variables["loop"] = loop;
        return execute(node.children[3]);
      });
      if (flow == Flow::kBreak) break;
    }
    loop.clear_if_namespace();
    return Flow::kNext;
  }

  void describe_turn(Dict& loop, const List& items, int64_t index) {
    const int64_t count = std::ssize(items);
    spend(kLoopSteps);
    loop.set("index0", index);
    loop.set("index", index + 1);
    loop.set("revindex0", count - index - 1);
    loop.set("revindex", count - index);
    loop.set("length", count);
    loop.set("first", index == 0);
    loop.set("last", index + 1 == count);
    loop.set("previtem", index > 0 ? items[index - 1] : Value::undefined("previtem"));
    loop.set("nextitem", index + 1 < count ? items[index + 1] : Value::undefined("nextitem"));
    loop.set("cycle", Value::function([index](const Arguments& arguments) {
               return get_item(arguments.positional, apply_operator("%", index, std::ssize(arguments.positional)));
             }));
  }

  void define_macro(const Node& macro) {
    // The scope holds the macro, so the macro must not hold the scope.
    scope_->variables[macro.name] =
        Value::function([this, &macro, home = std::weak_ptr(scope_)](const Arguments& given) {
          if (home.expired()) fail("the macro '{}' is called after the end of its scope", macro.name);
          return in_scope(home.lock(), [&] { return call_macro(macro, given); });
        });
  }

  Value call_macro(const Node& macro, const Arguments& arguments) {
    const size_t count = macro.children.size() - 1;
    if (arguments.positional.size() > count) fail("the macro '{}' takes at most {} arguments", macro.name, count);
    for (size_t i = 0; i < count; ++i) {
      const Node& parameter = macro.children[i + 1];
      const bool given = i < arguments.positional.size() || arguments.named.find_text(parameter.name) != nullptr;
      scope_->variables[parameter.name] = given ? arguments.get(i, parameter.name) : evaluate(parameter.children[0]);
    }
    return capture(macro.children[0]);
  }

  [[nodiscard]] Value look_up(const std::string& name) const {
    for (const Scope* scope = scope_.get(); scope != nullptr; scope = scope->outer.get()) {
      if (const auto found = scope->variables.find(name); found != scope->variables.end()) return found->second;
    }
    const Value* value = given_.find_text(name);
    if (value == nullptr) value = global_functions().find_text(name);
    return value == nullptr ? Value::undefined(name) : *value;
  }

  Value evaluate(const Node& node) {
    enter(node);
    Value value = evaluate_kind(node);
    --recursion_;
    return value;
  }

  // The kinds that decide which of their children are evaluated.
  Value evaluate_kind(const Node& node) {
    switch (node.kind) {
      case Kind::kLiteral:
        return node.value;
      case Kind::kVariable:
        return look_up(node.name);
      case Kind::kAnd:
      case Kind::kOr: {
        Value left = evaluate(node.children[0]);
        return left.truth() == (node.kind == Kind::kOr) ? left : evaluate(node.children[1]);
      }
      case Kind::kCompare:
        return all_comparisons_hold(node);
      case Kind::kChoice:
        return evaluate(node.children[evaluate(node.children[0]).truth() ? 1 : 2]);
      case Kind::kCapture:
        return in_scope(scope_, [&] { return capture(node.children[0]); });
      default:
        return combine(node, evaluate_children(node));
    }
  }

  // a < b < c is a < b and b < c.
  bool all_comparisons_hold(const Node& node) {
    Value left = evaluate(node.children[0]);
    for (const Node& link : std::span(node.children).subspan(1)) {
      Value right = evaluate(link.children[0]);
      if (!compare(link.name, left, right)) return false;
      left = std::move(right);
    }
    return true;
  }

  Arguments evaluate_children(const Node& node) {
    Arguments values;
    values.positional.reserve(node.children.size());
    for (const Node& child : node.children) {
      if (child.kind == Kind::kNamed) {
        values.named.set(child.name, evaluate(child.children[0]));
      } else {
        values.positional.push_back(evaluate(child));
      }
    }
    return values;
  }

  static Value combine(const Node& node, Arguments values) {
    List& parts = values.positional;
    switch (node.kind) {
      case Kind::kList:
      case Kind::kTuple:
        return {std::move(parts), node.kind == Kind::kList ? Value::Kind::kList : Value::Kind::kTuple};
      case Kind::kDict:
        for (size_t i = 0; i < parts.size(); i += 2) values.named.set(parts[i], parts[i + 1]);
        return std::move(values.named);
      case Kind::kAttribute:
        return get_attribute(parts[0], node.name);
      case Kind::kItem:
        return get_item(parts[0], parts[1]);
      case Kind::kSlice:
        return get_slice(parts[0], parts[1], parts[2], parts[3]);
      case Kind::kNot:
        return !parts[0].truth();
      case Kind::kOperator:
        return apply_operator(node.name, parts[0], parts[1]);
      default:
        return invoke(node, values);
    }
  }

  static Value invoke(const Node& node, Arguments& arguments) {
    const Value subject = std::move(arguments.positional.front());
    arguments.positional.erase(arguments.positional.begin());
    if (node.kind == Kind::kTest) return apply_test(node.name, subject, arguments);
    return node.kind == Kind::kCall ? subject.call(arguments) : apply_filter(node.name, subject, arguments);
  }

  static constexpr size_t kLoopSteps = 10;

  const Dict& given_;
  std::shared_ptr<Scope> scope_ = std::make_shared<Scope>();
  List namespaces_;
  std::string output_;
  int recursion_ = 0;
  int line_ = 1;
};

}  // namespace

std::string Template::render(const Dict& variables, int64_t most_steps) const {
  const StepLimit limit(most_steps);
  return Renderer(variables).run(root_);
}

}  // namespace lockstep::jinja
