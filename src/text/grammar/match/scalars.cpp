// The machine's steps in choices, texts and numbers.
#include <algorithm>

#include "text/grammar/match/machine.h"
#include "text/grammar/schema/exact_json.h"
#include "text/utf8.h"

namespace lockstep::grammar {

bool Machine::lives(const Thread& thread) {
  if (thread.kind == Kind::kChoice) return choice_lives(thread);
  if (thread.kind == Kind::kText) return text_lives(thread);
  return thread.kind != Kind::kNumber || number_progress(thread) != NumberRule::Progress::kDead;
}

// Keeps a thread that lives, and returns from one that has no closing mark and may end here.
void Machine::settle_scalar(const Thread& thread) {
  if (!lives(thread)) return;
  if (thread.kind == Kind::kChoice && !program_.choices[thread.rule].quoted) {
    const std::vector<Choice::Entry>& entries = program_.choices[thread.rule].entries;
    Thread rest = thread;
    for (; rest.state < rest.end && std::ssize(entries[rest.state].text) == rest.count; ++rest.state) {
      if (is_free(thread, entries[rest.state])) give_back(thread, &entries[rest.state]);
    }
    if (choice_lives(rest)) keep(rest);
    return;
  }
  keep(thread);
  if (thread.kind != Kind::kText || !thread.reader.is_idle()) return;
  const auto& [rule, spelling] = program_.texts[thread.rule];
  if (closing_mark(spelling) == kNone && rule->ends(runner(*rule), thread.state, thread.count)) give_back(thread);
}

bool Machine::is_free(const Thread& thread, const Choice::Entry& entry) {
  effort_.spend(thread.container == kNone ? 1 : 15);
  if (thread.only_required && !entry.required) return false;
  return thread.container == kNone || !members_.has(thread.container, entry.identity);
}

// To the entries whose next character is in a range. False if there are none.
bool Machine::narrow(Thread& thread, CharRange next) {
  const std::vector<Choice::Entry>& entries = program_.choices[thread.rule].entries;
  const auto first_from = [&](char32_t code) {
    const auto is_before = [&](const Choice::Entry& entry) {
      return std::ssize(entry.text) == thread.count || entry.text[thread.count] < code;
    };
    const auto found = std::partition_point(entries.begin() + thread.state, entries.begin() + thread.end, is_before);
    return static_cast<int>(found - entries.begin());
  };
  thread.state = first_from(next.first);
  thread.end = first_from(next.last + 1);
  ++thread.count;
  return thread.state < thread.end;
}

bool Machine::choice_lives(const Thread& thread) {
  const std::vector<Choice::Entry>& entries = program_.choices[thread.rule].entries;
  const auto has_free_entry = [&](const Thread& place) {
    return std::any_of(entries.begin() + place.state, entries.begin() + place.end,
                       [&](const Choice::Entry& entry) { return is_free(place, entry); });
  };
  if (thread.reader.is_idle()) return has_free_entry(thread);
  return thread.reader.may_become([&](CharRange range) {
    Thread next = thread;
    return narrow(next, range) && has_free_entry(next);
  });
}

void Machine::step_choice(Thread& thread, uint8_t byte) {
  const Choice& choice = program_.choices[thread.rule];
  if (!choice.quoted) {
    if (narrow(thread, {byte, byte})) settle_scalar(thread);
    return;
  }
  if (thread.phase == Phase::kUnopened) {
    thread.phase = Phase::kOpen;
    if (byte == '"') settle_scalar(thread);
    return;
  }
  if (byte == '"' && thread.reader.is_idle()) {
    const Choice::Entry& entry = choice.entries[thread.state];
    if (std::ssize(entry.text) == thread.count && is_free(thread, entry)) give_back(thread, &entry);
    return;
  }
  const CharReader::Read read = thread.reader.push(byte, true);
  if (read == CharReader::Read::kDead) return;
  if (read == CharReader::Read::kWhole) {
    const char32_t code = thread.reader.take();
    if (!narrow(thread, {code, code})) return;
  }
  settle_scalar(thread);
}

// That of a string of the text's whole characters.
std::string Machine::identity_so_far(const Thread& thread) {
  const bool is_json = program_.texts[thread.rule].spelling == Spelling::kJson;
  std::string identity = string_identity("");
  if (is_json && thread.phase == Phase::kUnopened) return identity;
  const std::string_view written = since(thread.start + (is_json ? 1 : 0));
  effort_.spend(10 + 2 * written.size());
  CharReader reader;
  for (const char byte : written) {
    if (reader.push(byte, is_json) == CharReader::Read::kWhole) append_utf8(identity, reader.take());
  }
  return identity;
}

// Whether a text that goes on with a character in `next` can end as no member of its container.
bool Machine::has_new_end(const Thread& thread, std::string& identity, int state, int count, CharRange next) {
  constexpr int kFarthestSearch = 500;
  const TextRule& rule = *program_.texts[thread.rule].rule;
  Runner& states = runner(rule);
  const size_t size = identity.size();
  return rule.language().alphabet.any_of(next, [&](CharRange range, int letter) {
    const int after = states.after_letter(state, letter);
    if (!rule.lives(states, after, count + 1)) return false;
    for (char32_t code = range.first; code <= range.last; ++code) {
      effort_.spend(30);
      identity.resize(size);
      append_utf8(identity, code);
      if (count - thread.count == kFarthestSearch || !members_.has_one_starting(thread.container, identity) ||
          (rule.ends(states, after, count + 1) && !members_.has(thread.container, identity)) ||
          has_new_end(thread, identity, after, count + 1, {0, kLastCharacter})) {
        return true;
      }
    }
    return false;
  });
}

bool Machine::text_lives(const Thread& thread) {
  const TextRule& rule = *program_.texts[thread.rule].rule;
  Runner& states = runner(rule);
  if (!rule.lives(states, thread.state, thread.count)) return false;
  if (!is_unsettled(thread)) {
    return thread.reader.is_idle() || thread.reader.may_become([&](CharRange range) {
      return rule.language().alphabet.any_of(range, [&](CharRange /*part*/, int letter) {
        return rule.lives(states, states.after_letter(thread.state, letter), thread.count + 1);
      });
    });
  }
  std::string identity = identity_so_far(thread);
  const auto goes_on_with = [&](CharRange range) {
    std::string longer = identity;
    return has_new_end(thread, longer, thread.state, thread.count, range);
  };
  if (!thread.reader.is_idle()) return thread.reader.may_become(goes_on_with);
  const bool ends = rule.ends(states, thread.state, thread.count) && !members_.has(thread.container, identity);
  return ends || goes_on_with({0, kLastCharacter});
}

void Machine::step_text(Thread& thread, uint8_t byte) {
  const auto& [rule, spelling] = program_.texts[thread.rule];
  if (thread.phase == Phase::kUnopened) {
    thread.phase = Phase::kOpen;
    if (byte == '"') settle_scalar(thread);
    return;
  }
  if (byte == closing_mark(spelling) && thread.reader.is_idle()) {
    if (!rule->ends(runner(*rule), thread.state, thread.count)) return;
    if (thread.container != kNone) {
      std::string identity = identity_so_far(thread);
      identity.pop_back();
      if (members_.has(thread.container, identity)) return;
      if (thread.object != kNone && program_.objects[thread.object].named.contains(identity)) return;
    }
    return give_back(thread);
  }
  const CharReader::Read read = thread.reader.push(byte, spelling == Spelling::kJson);
  if (read == CharReader::Read::kDead) return;
  if (read == CharReader::Read::kWhole) {
    thread.state = runner(*rule).after(thread.state, thread.reader.take());
    ++thread.count;
  }
  settle_scalar(thread);
}

NumberRule::Progress Machine::number_progress(const Thread& thread) {
  const NumberRule& rule = program_.numbers[thread.rule];
  effort_.spend(rule.is_plain ? 20 : rule.is_slow() ? 100'000 : 200);
  NumberRule::Taken taken;
  if (thread.container != kNone) {
    taken = [&](const Decimal& number) {
      effort_.spend(100);
      return members_.has(thread.container, number.text());
    };
  }
  return rule.read(since(thread.start), taken);
}

void Machine::step_number(const Thread& thread, uint8_t byte) {
  if ((byte < '0' || byte > '9') && byte != '-' && byte != '+' && byte != '.' && (byte | 0x20) != 'e') return;
  const NumberRule::Progress progress = number_progress(thread);
  if (progress != NumberRule::Progress::kDead) keep(thread);
  if (progress == NumberRule::Progress::kWhole) give_back(thread);
}

}  // namespace lockstep::grammar
