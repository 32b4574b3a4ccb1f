#include "models/blocks/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

namespace lockstep {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Each of these gives the share of a pair's frequency that is left unstretched, from 0 to 1.

double llama3_share(const Config& rope, double frequency) {
  const double turns = rope.size("original_max_position_embeddings") * frequency / kTurn;
  const double low = rope.positive("low_freq_factor");
  const double high = rope.positive("high_freq_factor");
  if (high <= low) rope.refuse("high_freq_factor", "more than low_freq_factor");
  return std::clamp((turns - low) / (high - low), 0.0, 1.0);
}

double yarn_share(const Config& rope, int positions, double theta, int width, int pair) {
  const auto pair_that_turns = [&](double turns) {
    return width * std::log(positions / (turns * kTurn)) / (2 * std::log(theta));
  };
  double first = pair_that_turns(rope.positive("beta_fast", 32));
  double last = pair_that_turns(rope.positive("beta_slow", 1));
  if (rope.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, width - 1.0);
  return 1 - std::clamp((pair - first) / std::max(last - first, 0.001), 0.0, 1.0);
}

}  // namespace

Rotary read_rotary(const Config& config, int head_width) {
  const char* section = config.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  Config rope = config.has(section) ? config.section(section) : Config("{}", "config.json");
  // Newer configs keep these two beside the scaling, and older ones outside it.
  const auto holder = [&](const char* key) -> Config {
    if (rope.has(key)) return rope;
    const bool is_inside = config.has("rope_parameters") && config.section("rope_parameters").has(key);
    return is_inside ? config.section("rope_parameters") : config;
  };
  const double theta = holder("rope_theta").positive("rope_theta", 10000);
  const double part = holder("partial_rotary_factor").positive("partial_rotary_factor", 1);
  const int width = part <= 1 ? static_cast<int>(head_width * part) : 0;
  if (width == 0 || width % 2 != 0) {
    holder("partial_rotary_factor")
        .refuse("partial_rotary_factor", "a share of head_dim that is a whole number of pairs");
  }
  const char* type_key = rope.has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.text(type_key, "default");
  if (type != "default" && type != "linear" && type != "llama3" && type != "yarn") {
    rope.refuse(type_key, "default, linear, llama3 or yarn");
  }
  const double factor = type == "default" ? 1 : rope.positive("factor");

  const std::vector<double> divisors = rope.numbers("divisors");  // a GGUF file's way to say llama3
  std::vector<int> sections = holder("mrope_section").integers("mrope_section");
  if (sections.size() != 3) sections = {11, 11, 10};
  Rotary rotary{.spatial = {3 * std::min(sections[1], width), 3 * std::min(sections[2], width)}};
  for (int pair = 0; pair < width / 2; ++pair) {
    const double frequency = std::pow(theta, -2.0 * pair / width);
    double share = 0;
    if (type == "llama3") share = llama3_share(rope, frequency);
    if (type == "yarn") {
      const int positions = rope.size("original_max_position_embeddings", config.size("max_position_embeddings"));
      share = yarn_share(rope, positions, theta, width, pair);
    }
    const double divisor = std::cmp_less(pair, divisors.size()) ? divisors[pair] : 1;
    rotary.frequencies.push_back(static_cast<float>(frequency * (share + (1 - share) / factor) / divisor));
  }
  if (type == "yarn") {
    if (rope.has("mscale_all_dim")) rope.refuse("mscale_all_dim", "nothing");
    rotary.scale = static_cast<float>(rope.positive("attention_factor", 1 + 0.1 * std::log(std::max(factor, 1.0))));
  }
  return rotary;
}

}  // namespace lockstep
