#include "server/training/update_check.h"

#include <algorithm>
#include <set>

#include "checkpoint/formats/matrices.h"
#include "server/api/api_error.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int kMostFolderEntries = 100'000;

void expect_under(const fs::path& root, const fs::path& path, const std::string& name) {
  std::error_code error;
  const fs::path resolved = fs::weakly_canonical(path, error);
  if (!error && std::mismatch(root.begin(), root.end(), resolved.begin(), resolved.end()).first == root.end()) return;
  throw ApiError(403, fmt::format("'{}' leads outside the folder of --allow-updates", valid_utf8(name)))
      .logged_as("a path leads outside the folder of --allow-updates");
}

std::string describe(const MatrixShape& matrix) {
  return fmt::format("{}{} [{}, {}]", matrix.bits > 0 ? fmt::format("{}-bit ", matrix.bits) : "",
                     format_name(matrix.format), matrix.rows, matrix.columns);
}

// Libraries write one tokenizer in several ways.
bool same_tokens(const Tokenizer& one, const Tokenizer& other) {
  constexpr std::string_view kSample = "It's 12345  o'CLOCK,\r\n\n\tcafe\u0301 नमस्ते 你好 x_1+=2 ";
  for (Token token = 0; token < std::max(one.size(), other.size()); ++token) {
    if (one.bytes(token) != other.bytes(token)) return false;
  }
  return one.encode(kSample, true) == other.encode(kSample, true);
}

}  // namespace

fs::path folder_under(const fs::path& root, const std::string& path) {
  if (path.empty() || path.find('\0') != std::string::npos) throw ApiError(400, "the path is empty, or holds a NUL");
  expect_under(root, root / path, path);
  std::error_code absent;
  fs::path folder = fs::canonical(root / path, absent);
  if (absent || !fs::is_directory(folder))
    throw ApiError(400, fmt::format("'{}' is no folder on the server", path)).logged_as("a path is no folder");
  constexpr auto kOptions =
      fs::directory_options::follow_directory_symlink | fs::directory_options::skip_permission_denied;
  int entries = 0;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder, kOptions)) {
    if (++entries > kMostFolderEntries)
      throw ApiError(400, fmt::format("the folder holds more than {} files", kMostFolderEntries));
    if (entry.is_symlink()) expect_under(root, entry.path(), fs::path(path) / entry.path().lexically_relative(folder));
  }
  return folder;
}

void expect_same_shapes(const ModelSurvey& loaded, const ModelSurvey& update, int context) {
  const auto [old, fresh] =
      std::ranges::mismatch(loaded.matrices, update.matrices, [](const MatrixShape& a, const MatrixShape& b) {
        return std::tie(a.format, a.rows, a.columns, a.bits) == std::tie(b.format, b.rows, b.columns, b.bits);
      });
  if (old != loaded.matrices.end() && fresh != update.matrices.end()) {
    fail("tensor {}.weight: expected {} as in the loaded {}, found {}", fresh->name, describe(*old), old->name,
         describe(*fresh));
  }
  if (old != loaded.matrices.end()) fail("tensor {}.weight is missing", old->name);
  if (fresh != update.matrices.end()) fail("tensor {}.weight: the loaded model has no such matrix", fresh->name);
  if (update.info.max_positions < context)
    fail("config.json: max_position_embeddings is less than the context of {}", context);
  if (update.info.routes.chosen != loaded.info.routes.chosen)
    fail("config.json: num_experts_per_tok differs from the loaded one");
}

void expect_same_settings(const Service& service, const Checkpoint& loaded, const Checkpoint& update) {
  const auto expect = [](bool is_same, const char* what) {
    if (!is_same)
      fail("{} differs from the loaded one, and only a restart changes that: leave it out of the folder", what);
  };
  if (update.tokenizer_json() != loaded.tokenizer_json() ||
      update.tokenizer_config_json() != loaded.tokenizer_config_json())
    expect(same_tokens(service.tokenizer, Tokenizer(update.tokenizer_json(), update.tokenizer_config_json())),
           "tokenizer.json");
  expect(update.chat_template() == loaded.chat_template() && update.tool_template() == loaded.tool_template(),
         "the chat template");
  const auto stops = [](const Checkpoint& one) { return std::set(one.stop_ids().begin(), one.stop_ids().end()); };
  expect(update.generation() == loaded.generation() && stops(update) == stops(loaded), "generation_config.json");
  expect(update.picture_rows() == loaded.picture_rows() &&
             (loaded.picture_rows() == 0 || update.size_rules() == loaded.size_rules()),
         "preprocessor_config.json");
}

}  // namespace lockstep
