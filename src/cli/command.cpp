#include "cli/command.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "checkpoint/hub/hub_cache.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

template <typename Number>
bool parse_within(const std::string& text, Number least, Number most, Number& value) {
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  return error == std::errc() && stop == end && value >= least && value <= most;
}

const CommandEntry*& newest_entry() noexcept {
  static const CommandEntry* entry = nullptr;
  return entry;
}

}  // namespace

int parse_integer(std::string_view option, const std::string& text, int least, int most) {
  const int shift = text.ends_with('k') || text.ends_with('K')   ? 10
                    : text.ends_with('m') || text.ends_with('M') ? 20
                                                                 : 0;
  int value = 0;
  if (!parse_within(text.substr(0, text.size() - (shift > 0 ? 1 : 0)), shift > 0 ? 1 : least, most >> shift, value)) {
    fail("{} takes a whole number from {} to {}, not '{}'", option, least, most, text);
  }
  return shift > 0 ? value << shift : value;
}

double parse_real(std::string_view option, const std::string& text, double least, double most) {
  double value = 0;
  if (!parse_within(text, least, most, value)) {
    fail("{} takes a number from {} to {}, not '{}'", option, least, most, text);
  }
  return value;
}

std::vector<std::string> split_list(std::string_view list) {
  std::vector<std::string> entries;
  for (size_t start = 0; start < list.size();) {
    const size_t end = std::min(list.find(',', start), list.size());
    if (const std::string_view entry = trim(list.substr(start, end - start)); !entry.empty())
      entries.emplace_back(entry);
    start = end + 1;
  }
  return entries;
}

void Options::required(const std::string& name, std::string& target, const std::string& help) {
  add({name, "TEXT", help, [&target](const std::string& text) { target = text; }, true});
}

void Options::model(std::string& target, const std::string& help, bool is_required) {
  add({"MODEL", "TEXT", help,
       [&target](const std::string& text) {
         std::error_code ignored;
         target = std::filesystem::exists(text, ignored) ? text : hub_name_of_address(text);
       },
       is_required});
}

void Options::flag(const std::string& name, bool& target, const std::string& help) {
  add({name, "", help, [&target](const std::string&) { target = true; }});
}

void Options::text(const std::string& name, std::string& target, const std::string& help) {
  add({name, "TEXT", help, [&target](const std::string& text) { target = text; }});
}

void Options::choice(const std::string& name, std::string& target, const std::vector<std::string>& choices,
                     const std::string& help) {
  const std::string listed = fmt::format("{}", fmt::join(choices, "|"));
  add({name, listed, help, [=, &target](const std::string& text) {
         if (std::ranges::find(choices, text) == choices.end()) fail("{} takes {}, not '{}'", name, listed, text);
         target = text;
       }});
}

CommandEntry::CommandEntry(const char* command_name, const char* command_summary, Factory factory) noexcept
    : name(command_name), summary(command_summary), make(factory), next(newest_entry()) {
  newest_entry() = this;
}

std::map<std::string, DeclaredCommand> declare_commands() {
  std::map<std::string, DeclaredCommand> commands;
  for (const CommandEntry* entry = newest_entry(); entry != nullptr; entry = entry->next) {
    DeclaredCommand& declared = commands[entry->name] = {entry->summary, entry->make()};
    declared.command->declare(declared.options);
    declared.options.add({kConfigFlag, "PATH", "Read flags from this TOML file; those given here come first", {}});
  }
  return commands;
}

}  // namespace lockstep
