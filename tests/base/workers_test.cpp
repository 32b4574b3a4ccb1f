#include "base/workers.h"

#include <gmock/gmock.h>

#include "base/error.h"

namespace lockstep {
namespace {

TEST(Workers, OfSeveralFailuresTheLowestIndexIsThrownAndAllBeforeItRan) {
  Workers workers(4);
  for (size_t first_bad = 0; first_bad < 200; ++first_bad) {
    std::vector<int> runs(256);
    const auto work = [&](size_t index) {
      if (index == first_bad) std::this_thread::sleep_for(std::chrono::microseconds(200));
      if (index >= first_bad) fail("{}", index);
      ++runs[index];
    };
    ASSERT_THAT([&] { workers.for_each(runs.size(), 3, work); },
                testing::ThrowsMessage<Error>(std::to_string(first_bad)));
    runs.resize(first_bad);
    ASSERT_THAT(runs, testing::Each(1));
  }
}

}  // namespace
}  // namespace lockstep
