#include "text/grammar/compile/pruning.h"

#include <algorithm>
#include <set>

#include "text/grammar/schema/exact_json.h"

namespace lockstep::grammar {
namespace {

class Pruner {
 public:
  Pruner(Program& program, int first_node, std::vector<std::vector<DraftCase>> drafts, Effort& effort)
      : program_(program), first_(first_node), drafts_(std::move(drafts)), effort_(effort), refusals_(drafts_.size()) {}

  void run() {
    do {
      find_options();
    } while (spread_refusals());
    if (refusals_[0] != nullptr) throw Error(*refusals_[0]);
    std::set<Option> kept;
    for (size_t index = 0; index < drafts_.size(); ++index) {
      kept.insert(options_of(first_ + index).begin(), options_of(first_ + index).end());
    }
    for (const Option option : kept) {
      if (option.kind == Kind::kArray) program_.arrays[option.rule] = trimmed(program_.arrays[option.rule]);
      if (option.kind == Kind::kObject) finish(program_.objects[option.rule]);
    }
  }

 private:
  using Kind = Option::Kind;

  [[nodiscard]] std::vector<Option>& options_of(size_t node) const { return program_.nodes[node].options; }
  [[nodiscard]] bool has_value(int node) const { return node != kNone && !options_of(node).empty(); }

  // Later nodes are mostly parts of earlier ones, so going backwards takes few passes.
  void find_options() {
    for (size_t index = 0; index < drafts_.size(); ++index) options_of(first_ + index).clear();
    for (bool changed = true; std::exchange(changed, false);) {
      for (size_t index = drafts_.size(); index-- > 0;) {
        std::set<Option> found;
        for (const DraftCase& each : drafts_[index]) {
          effort_.spend(10 + 30 * each.options.size());
          for (const Option option : each.options) {
            if (each.refusal.empty() && has_value(option)) found.insert(option);
          }
        }
        changed = changed || found.size() > options_of(first_ + index).size();
        options_of(first_ + index).assign(found.begin(), found.end());
      }
    }
  }

  bool has_value(Option option) {
    if (option.kind == Kind::kObject) return has_value(program_.objects[option.rule]);
    if (option.kind != Kind::kArray) return true;
    const ArrayRule array = trimmed(program_.arrays[option.rule]);
    if (array.count.least > array.count.most || array.matches.least > std::min(array.matches.most, array.count.most)) {
      return false;
    }
    return !array.unique || !array.prefix.empty() || array.count.least <= 1 ||
           distinct_values(array.item, array.count.least) >= array.count.least;
  }

  bool has_value(const ObjectRule& object) {
    effort_.spend(2 * object.properties.size());
    int64_t keys = 0;
    for (const ObjectRule::Property& property : object.properties) {
      if (property.required && !has_value(property.node)) return false;
      keys += has_value(property.node) ? 1 : 0;
    }
    int other_keys = 0;
    for (const ObjectRule::OtherKeys& others : object.others) {
      if (has_value(others.node)) other_keys = std::max(other_keys, program_.texts[others.text].rule->some_texts());
    }
    return std::max(object.required, object.count.least) <= std::min<int64_t>(object.count.most, keys + other_keys);
  }

  // With the counts that its items allow.
  ArrayRule trimmed(ArrayRule array) {
    effort_.spend(20 + array.prefix.size());
    const auto gap = std::ranges::find_if_not(array.prefix, [&](int node) { return has_value(node); });
    const auto filled = static_cast<int>(gap - array.prefix.begin());
    if (!has_value(array.match)) {
      array.match = kNone;
      array.matches.most = 0;
    }
    if (gap != array.prefix.end() || !has_value(array.item)) {
      array.item = kNone;
      array.count.narrow({0, array.match == kNone ? filled : array.matches.most});
    }
    array.prefix.resize(filled);
    return array;
  }

  // No more than there are. Only a node's choices are known to share none.
  int distinct_values(int node, int enough) {
    constexpr int kMostCounted = 10'000;
    if (node == kNone) return 0;
    std::set<std::string_view> listed;
    int most = 0;
    for (const Option option : options_of(node)) {
      if (option.kind == Kind::kChoice) {
        effort_.spend(50 * program_.choices[option.rule].entries.size());
        for (const Choice::Entry& entry : program_.choices[option.rule].entries) listed.insert(entry.identity);
      } else if (option.kind == Kind::kNumber) {
        effort_.spend(200 * std::min(enough, kMostCounted));
        most = std::max(most, program_.numbers[option.rule].count(std::min(enough, kMostCounted)));
      } else {
        most = std::max(most, option.kind == Kind::kText ? program_.texts[option.rule].rule->some_texts() : enough);
      }
    }
    return std::max(most, static_cast<int>(listed.size()));
  }

  // An array or object that repeats an earlier item is refused its closing bracket, so it must be able to grow.
  [[nodiscard]] bool can_always_grow(Option option) const {
    if (option.kind == Kind::kArray) {
      const ArrayRule& array = program_.arrays[option.rule];
      const auto is_filled = [&](int node) { return has_value(node); };
      return array.count.most == kUnbounded && !array.unique && has_value(array.item) &&
             std::ranges::all_of(array.prefix, is_filled);
    }
    if (option.kind != Kind::kObject) return true;
    const ObjectRule& object = program_.objects[option.rule];
    return object.count.most == kUnbounded &&
           std::ranges::any_of(object.others, [&](const ObjectRule::OtherKeys& others) {
             return has_value(others.node) && program_.texts[others.text].rule->is_endless();
           });
  }

  [[nodiscard]] bool keeps_items_apart(const ArrayRule& array) const {
    if (!array.unique || array.count.most <= 1) return true;
    if (!array.prefix.empty() && array.count.least > 1) return false;
    return std::ranges::all_of(parts_of(array), [&](int node) {
      return std::ranges::all_of(options_of(node), [&](Option option) { return can_always_grow(option); });
    });
  }

  static std::vector<int> parts_of(const ArrayRule& array) {
    std::vector<int> nodes = array.prefix;
    nodes.push_back(array.item);
    if (array.match != kNone) nodes.push_back(array.match);
    return nodes;
  }

  const std::string* refusal_of(const DraftCase& each, Option option) {
    std::vector<int> nodes;
    if (option.kind == Kind::kArray) {
      if (!keeps_items_apart(program_.arrays[option.rule])) return &each.unique_refusal;
      nodes = parts_of(program_.arrays[option.rule]);
    } else if (option.kind == Kind::kObject) {
      for (const auto& property : program_.objects[option.rule].properties) nodes.push_back(property.node);
      for (const auto& others : program_.objects[option.rule].others) nodes.push_back(others.node);
    }
    effort_.spend(20 + 4 * nodes.size());
    const auto refused = std::ranges::find_if(nodes, [&](int node) { return refusals_[node - first_] != nullptr; });
    return refused == nodes.end() ? nullptr : refusals_[*refused - first_];
  }

  // True if a case was newly refused.
  bool spread_refusals() {
    bool changed = false;
    for (size_t index = drafts_.size(); index-- > 0;) {
      const std::string* refusal = nullptr;
      bool has_other = false;
      for (DraftCase& each : drafts_[index]) {
        for (const Option option : each.options) {
          const std::string* inner = each.refusal.empty() ? refusal_of(each, option) : nullptr;
          if (inner == nullptr) continue;
          each.refusal = *inner;
          changed = true;
        }
        if (refusal == nullptr && !each.refusal.empty()) refusal = &each.refusal;
        has_other = has_other || (each.refusal.empty() && !each.is_null &&
                                  std::ranges::any_of(each.options, [&](Option option) { return has_value(option); }));
      }
      if (has_other || refusal == nullptr || refusals_[index] != nullptr) continue;
      refusals_[index] = refusal;
      changed = true;
    }
    return changed;
  }

  void finish(ObjectRule& object) {
    std::erase_if(object.properties, [&](const ObjectRule::Property& property) { return !has_value(property.node); });
    std::erase_if(object.others, [&](const ObjectRule::OtherKeys& others) { return !has_value(others.node); });
    std::vector<Choice::Entry> names;
    names.reserve(object.properties.size());
    for (const auto& [name, node, required] : object.properties) {
      names.push_back({code_points(name), string_identity(name), node, required});
    }
    object.names = program_.add(Choice(std::move(names), true)).rule;
  }

  Program& program_;
  int first_;
  std::vector<std::vector<DraftCase>> drafts_;
  Effort& effort_;
  std::vector<const std::string*> refusals_;  // of each node
};

}  // namespace

void prune(Program& program, int first_node, std::vector<std::vector<DraftCase>> drafts, Effort& effort) {
  Pruner(program, first_node, std::move(drafts), effort).run();
}

}  // namespace lockstep::grammar
