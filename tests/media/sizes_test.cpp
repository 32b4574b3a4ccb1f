#include "media/sizes.h"

#include <gtest/gtest.h>

#include "base/error.h"

namespace lockstep {
namespace {

TEST(FitImage, GivesTheSizesOfTransformers) {
  const std::vector<std::pair<ImageSize, ImageSize>> cases = {
      {{100, 150}, {224, 320}},     {{400, 400}, {384, 384}},     {{720, 1280}, {704, 1280}},
      {{1080, 1920}, {1088, 1920}}, {{3024, 4032}, {3008, 4032}}, {{6000, 8000}, {3520, 4704}}};
  for (const auto& [size, fitted] : cases) EXPECT_EQ(fit_image(size, {}), fitted) << size.height;
  EXPECT_THROW(fit_image({10, 2001}, {}), Error);
}

TEST(FitImage, NeverPassesTheLimit) {
  const SizeRules rules{.image = {4096, 4096}};
  for (const ImageSize size : {ImageSize{1, 200}, {9000, 50}, {33, 47}})
    EXPECT_LE(fit_image(size, rules).pixels(), 4096);
}

TEST(FitFrames, CapsEachPicture) {
  EXPECT_EQ(fit_frames({720, 1280}, 20, {}), (ImageSize{640, 1152}));
  EXPECT_EQ(fit_frames({16, 48}, 4, {}), (ImageSize{32, 96}));
}

TEST(ChooseFrames, TakesTwoASecondWithinTheLimits) {
  EXPECT_EQ(choose_frames(90, 30, {}), (std::vector{0, 18, 36, 53, 71, 89}));
  EXPECT_EQ(choose_frames(10, 30, {}), (std::vector{0, 3, 6, 9}));
  EXPECT_EQ(choose_frames(3, 30, {}), (std::vector{0, 1, 2}));
  EXPECT_EQ(choose_frames(100000, 30, {}).size(), 768);
}

}  // namespace
}  // namespace lockstep
