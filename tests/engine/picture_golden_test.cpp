// Each stage from the files to the scores, against transformers.
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/fingerprint.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/files.h"
#include "engine/toy_engine.h"
#include "media/image_file.h"
#include "media/resize.h"
#include "media/video.h"
#include "models/picture_places.h"
#include "models/tower.h"
#include "text/chat/chat_format.h"
#include "text/chat/sight_marks.h"

namespace lockstep {
namespace {

class PictureGolden : public ToyTest, public testing::WithParamInterface<const char*> {
 protected:
  PictureGolden() {
    const Checkpoint checkpoint(folder_);
    const SizeRules rules = checkpoint.size_rules();
    const auto image_of = [](const std::string& name) {
      return decode_image(map_file("tests/models/seeing-flash-next/" + name + ".png").text());
    };
    Conversation conversation;
    for (const char* name : {"wide", "tall"}) {
      const Image image = image_of(name);
      conversation.sights.push_back(
          std::make_shared<Sight>(Sight{{make_picture({resized(image, fit_image(image.size, rules))})}}));
    }
    FramePairs pairs({0, 1, 2}, 2, rules, [](int64_t) {});
    for (const char* name : {"frame0", "frame1", "frame2"}) pairs.add(image_of(name));
    conversation.sights.push_back(std::make_shared<Sight>(pairs.finish()));
    std::string& content = conversation.messages.emplace_back().content;
    for (size_t index = 0; index < 4; ++index)
      content += golden_["texts"][index].get<std::string>() + (index < 3 ? SightMark{index, index == 2}.text() : "");
    const Tokenizer tokenizer(checkpoint.tokenizer_json(), checkpoint.tokenizer_config_json());
    prompt_ = ChatFormat(tokenizer, checkpoint.chat_template()).prompt(conversation);
  }

  static void expect_near(const std::vector<double>& found, const nlohmann::json& wanted) {
    ASSERT_EQ(found.size(), wanted["logprobs"].size());
    std::vector<double> gaps = wanted["logprobs"];
    for (size_t at = 0; at < gaps.size(); ++at) gaps[at] = std::abs(gaps[at] - found[at]);
    EXPECT_LE(std::reduce(gaps.begin(), gaps.end()) / static_cast<double>(gaps.size()), wanted["limit"].get<double>());
    EXPECT_LE(std::ranges::max(gaps), wanted["worst_limit"].get<double>());
  }

  const std::string folder_ = std::string("tests/models/") + GetParam();
  const nlohmann::json golden_ = nlohmann::json::parse(read_text(folder_ + "/golden.json"));
  ChatPrompt prompt_;
};

TEST_P(PictureGolden, TokensPixelsAndPositionsAreEqual) {
  ASSERT_EQ(prompt_.tokens, golden_["ids"].get<std::vector<Token>>());
  EXPECT_NE(prompt_.pictures[1].first % 4, 0);
  for (size_t index = 0; index < 2; ++index) {
    const std::vector<uint8_t>& rgb = prompt_.pictures[index].picture->frames[0].rgb;
    EXPECT_EQ(sha256_hex(std::string(rgb.begin(), rgb.end())), golden_["pixels"][index].get<std::string>());
  }
  PicturePlaces places(prompt_.pictures);
  std::vector<std::vector<int>> positions(3);
  for (int position = 0; position < std::ssize(prompt_.tokens); ++position) {
    const Shift shift = places.shift_at(position);
    for (int pair = 0; pair < 3; ++pair) positions[pair].push_back(SpatialPairs{3, 3}.place(pair, position, shift));
  }
  EXPECT_EQ(nlohmann::json(positions), golden_["positions"]);
}

TEST_P(PictureGolden, TowerRowsAreWithinTheLimits) {
  const Workspace workspace(backend(), toy(GetParam()), toy_options());
  const Tower& tower = *workspace.model.tower();
  int rows = 0;
  for (const PlacedPicture& placed : prompt_.pictures) {
    for (int piece = 0; piece < tower.pieces(*placed.picture); ++piece)
      tower.run(backend(), *placed.picture, piece, rows);
    rows += placed.picture->rows();
  }
  const std::vector<Bf16> values = backend().device.fetch(tower.shelf().data, size_t{1} * rows * tower.shelf().width);
  std::vector<double> found;
  for (size_t at = 0; at < values.size(); at += 3) found.push_back(100 * to_float(values[at]));
  expect_near(found, golden_["tower"]);
}

TEST_P(PictureGolden, LogprobsAreWithinTheLimits) {
  Stepper engine(backend(), toy(GetParam()), toy_options());
  Request request = toy_request(prompt_.tokens, 0);
  request.pictures = prompt_.pictures;
  request.score_prompt = true;
  std::vector<double> found;
  for (const KeptToken& token : engine.run(request).prompt) found.push_back(token.logprob);
  expect_near(found, golden_);
}

INSTANTIATE_TEST_SUITE_P(Toys, PictureGolden, testing::Values("seeing-flash-next", "seeing-qwen3.5"));

}  // namespace
}  // namespace lockstep
