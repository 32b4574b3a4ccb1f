#include "text/grammar/schema/formats.h"

#include <map>
#include <mutex>
#include <string>

#include "text/grammar/automata/pattern.h"

namespace lockstep::grammar {
namespace {

struct FormatSource {
  std::string pattern;
  int longest = kUnbounded;
  bool is_complete = false;
};

using FormatSources = std::map<std::string, FormatSource, std::less<>>;

constexpr std::string_view kHexDigit = "[0-9a-fA-F]";

void add_time_formats(FormatSources& all) {
  const std::string fourth = "(0[48]|[2468][048]|[13579][26])";
  const std::string day = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31";
  const std::string date = fmt::format("((?!0000)[0-9]{{4}}-({0})|([0-9]{{2}}{1}|{1}00)-02-29)", day, fourth);
  const std::string time =
      fmt::format(R"({0}:[0-5][0-9](\.[0-9]{{1,32}})?(Z|[+-]{0}))", "([01][0-9]|2[0-3]):[0-5][0-9]");
  all["date"] = {date, kUnbounded, true};
  all["time"] = {time, kUnbounded, true};
  all["date-time"] = {date + "T" + time, kUnbounded, true};
  // The counts of digits keep it within what Python's timedelta holds.
  all["duration"] = {
      "P([0-9]{1,7}W|(?=.)([0-9]{1,5}Y)?([0-9]{1,6}M)?([0-9]{1,8}D)?"
      R"((T(?=.)([0-9]{1,5}H)?([0-9]{1,7}M)?([0-9]{1,9}(\.[0-9]{1,9})?S)?)?))"};
}

std::string ipv6_pattern(const std::string& ipv4) {
  const std::string group = fmt::format("{}{{1,4}}", kHexDigit);
  const auto groups = [&](int count) { return fmt::format("({}:){{{}}}", group, count); };
  const auto last = [&](int count) {
    return count >= 2 ? fmt::format("{0}({1}:{1}|{2})", groups(count - 2), group, ipv4) : count == 1 ? group : "";
  };
  std::string pattern = last(8);
  for (int after = 0; after <= 7; ++after) {
    const std::string before = after == 7 ? "" : fmt::format("(({0}:){{0,{1}}}{0})?", group, 6 - after);
    pattern += fmt::format("|{}::{}", before, last(after));
  }
  return "(" + pattern + ")";
}

// `letters` are allowed wherever ASCII's are, but in the scheme.
void add_uri_formats(FormatSources& all, const std::string& name, std::string_view letters, const std::string& ipv6) {
  const auto of = [&](std::string_view more) {
    return fmt::format("([-A-Za-z0-9._~!$&'()*+,;={}{}]|%{}{{2}})", more, letters, kHexDigit);
  };
  const std::string authority = fmt::format(R"(({}*@)?(\[{}\]|{}*)(:[0-9]*)?)", of(":"), ipv6, of(""));
  const std::string segments = fmt::format("(/{}*)*", of(":@"));
  const std::string rooted = fmt::format("//{0}{1}|/({2}+{1})?", authority, segments, of(":@"));
  const std::string tail = fmt::format(R"((\?{0}*)?(#{0}*)?)", of(":@/?"));
  const std::string uri = fmt::format("[A-Za-z][-A-Za-z0-9+.]*:({}|{}+{})?{}", rooted, of(":@"), segments, tail);
  all[name] = {uri};
  all[name + "-reference"] = {fmt::format("{}|({}|{}+{})?{}", uri, rooted, of("@"), segments, tail)};
}

void add_address_formats(FormatSources& all) {
  const std::string variable = R"([A-Za-z0-9_]+(\.[A-Za-z0-9_]+)*(:[1-9][0-9]{0,2}|\*)?)";
  all["uri-template"] = {
      fmt::format(R"(([-!#$&(-;=?-\[\]_a-z~]|%{0}{{2}}|\{{[+#./;?&]?{1}(,{1})*\}})*)", kHexDigit, variable)};
  const std::string ipv4 = fmt::format(R"({0}(\.{0}){{3}})", "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])");
  const std::string ipv6 = ipv6_pattern(ipv4);
  all["ipv4"] = {ipv4, kUnbounded, true};
  all["ipv6"] = {ipv6, kUnbounded, true};
  add_uri_formats(all, "uri", "", ipv6);
  add_uri_formats(all, "iri", R"(\u00A0-\uD7FF\uF900-\uFDCF\uFDF0-\uFFEF)", ipv6);
  const std::string label = "[A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?";
  all["hostname"] = {fmt::format(R"({0}(\.{0})*)", label), 253};
  const std::string atom = "[-A-Za-z0-9!#$%&'*+/=?^_`{|}~]+";
  all["email"] = {
      fmt::format(R"({0}(\.{0})*@((?![^.]{{2}}--){1}\.)+([A-Za-z]{{2,24}}|(?i:xn)--[-A-Za-z0-9]{{1,30}}[A-Za-z0-9]))",
                  atom, label),
      254};
  all["idn-email"] = all["email"];
  all["idn-hostname"] = {fmt::format(R"({0}(\.{0})*)", "(?![^.]{2}--)" + label), 253};
}

FormatSources format_sources() {
  FormatSources all;
  add_time_formats(all);
  add_address_formats(all);
  const auto uuid = [](std::string_view version, std::string_view variant) {
    return fmt::format("{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}", kHexDigit, version, variant);
  };
  all["uuid"] = {uuid(kHexDigit, kHexDigit), kUnbounded, true};
  for (int version = 1; version <= 8; ++version) {
    all[fmt::format("uuid{}", version)] = {uuid(std::to_string(version), "[89abAB]")};
  }
  const std::string pointer = "(/([^/~]|~[01])*)*";
  all["json-pointer"] = {pointer, kUnbounded, true};
  all["relative-json-pointer"] = {fmt::format("(0|[1-9][0-9]*)(#|{})", pointer)};
  return all;
}

}  // namespace

const Format* find_format(std::string_view name) {
  static const FormatSources sources = format_sources();
  static std::mutex mutex;
  static std::map<std::string, Format> built;
  const auto source = sources.find(name);
  if (source == sources.end()) return nullptr;
  const std::scoped_lock lock(mutex);
  Format& format = built[source->first];
  if (!format.language) {
    Effort effort(kUnbounded);
    format = {std::make_shared<Language>(whole_matches(source->second.pattern, effort), effort), source->second.longest,
              source->second.is_complete};
  }
  return &format;
}

}  // namespace lockstep::grammar
