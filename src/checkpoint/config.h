#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// Throws an Error that names `file` and the place, unless `text` is a JSON object.
nlohmann::json parse_json_object(std::string_view text, std::string_view file);

// An object in a configuration file. Null reads as absent. A getter without a fallback requires its key, and every
// one throws an Error that names the file and the key if the value is of the wrong kind.
class Config {
 public:
  Config(std::string_view text, std::string_view file);

  [[nodiscard]] bool has(std::string_view key) const { return find(key) != nullptr; }
  [[nodiscard]] Config section(std::string_view key) const;
  // The objects in a list or in an object; none if it is absent.
  [[nodiscard]] std::vector<Config> sections(std::string_view key) const;
  // text_config in a multimodal checkpoint, else this.
  [[nodiscard]] Config text_model() const { return has("text_config") ? section("text_config") : *this; }

  [[nodiscard]] int integer(std::string_view key, std::optional<int> fallback = {}) const;
  // Positive integers, bounded so that the shapes made of them fit an int.
  [[nodiscard]] int size(std::string_view key, std::optional<int> fallback = {}) const;
  [[nodiscard]] int count(std::string_view key, std::optional<int> fallback = {}, int most = 4096) const;
  [[nodiscard]] double number(std::string_view key, std::optional<double> fallback = {}) const;
  [[nodiscard]] double positive(std::string_view key, std::optional<double> fallback = {}) const;
  [[nodiscard]] bool flag(std::string_view key, bool fallback) const;
  [[nodiscard]] std::string text(std::string_view key, const char* fallback = nullptr) const;
  // Empty if absent. A lone integer reads as a list of one.
  [[nodiscard]] std::vector<int> integers(std::string_view key) const;
  [[nodiscard]] std::vector<double> numbers(std::string_view key) const;
  [[nodiscard]] std::vector<std::string> texts(std::string_view key) const;

  [[noreturn]] void refuse(std::string_view key, std::string_view expected) const;

  [[nodiscard]] const nlohmann::json& json() const { return *object_; }

 private:
  [[nodiscard]] const nlohmann::json* find(std::string_view key) const;
  [[nodiscard]] Config inner(std::string_view key, const nlohmann::json* value) const;

  std::shared_ptr<const nlohmann::json> object_;
  std::string place_;  // what an error puts before a key
};

}  // namespace lockstep
