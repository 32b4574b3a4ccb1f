#include "backends/cuda/overlap.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>

namespace lockstep::cuda {
namespace {

class Overlap : public testing::Test {
 protected:
  void expect_refusal(const Footprint& reader, const char* writer) {
    EXPECT_THAT([&] { running.start("Reader", reader); },
                testing::ThrowsMessage<Error>(
                    testing::StrEq(fmt::format("Reader reads before its wait what {} may still be writing", writer))));
  }

  std::array<Bf16, 64> memory{};
  RowsView first{memory.data(), 2, 8, 16};
  RowsView second{memory.data() + 24, 2, 8, 16};
  RunningKernels running;
};

TEST_F(Overlap, RefusesAnEarlyReadOfWhatTheKernelBeforeWrites) {
  running.start("Product", {.writes = {second, first}});
  expect_refusal({.early_reads = {first.row(1) + 7}}, "Product");
}

TEST_F(Overlap, AllowsAnEarlyReadOfTheNeighbouringBytes) {
  running.start("Product", {.writes = {first}});
  EXPECT_NO_THROW(running.start("Reader", {.early_reads = {second}}));
}

TEST_F(Overlap, AKernelThatWaitsFirstEndsThoseBeforeIt) {
  running.start("Product", {.writes = {first}});
  running.start("Spans", {.writes = {second}});
  EXPECT_NO_THROW(running.start("Reader", {.early_reads = {first}}));
}

TEST_F(Overlap, EarlyReleasesKeepAllBeforeThemRunning) {
  running.start("Product", {.writes = {first}});
  running.start("Prepare", {.writes = {second}, .releases_early = true});
  running.start("Score", {.releases_early = true});
  expect_refusal({.early_reads = {first}}, "Product");
  expect_refusal({.early_reads = {second}}, "Prepare");
}

TEST_F(Overlap, NothingRunsAcrossACopyOrAWait) {
  running.start("Product", {.writes = {first}, .releases_early = true});
  running.end_all();
  EXPECT_NO_THROW(running.start("Reader", {.early_reads = {first}}));
}

TEST_F(Overlap, AbsentArraysMeetNothing) {
  const float* absent = nullptr;
  running.start("Product", {.writes = {RowsView{}, absent, first.first(0)}});
  EXPECT_NO_THROW(running.start("Reader", {.early_reads = {RowsView{}, absent, first}}));
}

TEST_F(Overlap, TellsStatesApartByLayerAndSegment) {
  std::array<Segment, 2> segments{};
  std::array<std::byte, 512> slots{};
  const auto state = [&](int segment, int count, size_t layer) {
    return Region({.segments = &segments[segment], .segment_count = count, .memory = {slots.data()}}, {.slot = layer});
  };
  running.start("Window", {.writes = {state(1, 1, 0)}});
  expect_refusal({.early_reads = {state(0, 2, 0)}}, "Window");
  EXPECT_NO_THROW(running.start("Reader", {.early_reads = {state(0, 1, 0), state(0, 2, 256), &segments[1]}}));
}

}  // namespace
}  // namespace lockstep::cuda
