// The prompt cache in host memory and in a folder.
#include <sys/resource.h>

#include <csignal>
#include <fstream>

#include "checkpoint/scratch_folder.h"
#include "engine/toy_engine.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int kArchivedTokens = 300;

class Archive : public ToyTest, public testing::WithParamInterface<const char*> {
 protected:
  static Model& model() { return toy(GetParam()); }
  static double gib_of_entries(double count) {
    const LayerBytes& bytes = model().info().lane_bytes;
    const size_t entry = round_up(bytes.slot, bytes.page) + bytes.page * pages_for(kArchivedTokens);
    return count * static_cast<double>(entry) / static_cast<double>(gibibytes(1));
  }
  // A model without a recurrent state gets whole pages back.
  static int restorable() { return model().info().lane_bytes.slot > 0 ? kArchivedTokens - 1 : 256; }

  static EngineOptions in_host(double entries) {
    EngineOptions options = toy_options();
    options.prompt_cache_gib = gib_of_entries(1);
    options.prompt_cache_host_gib = gib_of_entries(entries);
    options.archives_all = true;
    return options;
  }
  [[nodiscard]] EngineOptions in_folder() const {
    EngineOptions options = in_host(0);
    options.prompt_cache_dir = folder();
    options.weights_identity = "the toy";
    return options;
  }
  [[nodiscard]] fs::path folder() const { return scratch_.path / "prefixes"; }
  [[nodiscard]] std::vector<fs::path> files() const { return {fs::directory_iterator(folder()), {}}; }

  static Request request_of(int seed, int reply = 8) {
    return toy_request(toy_prompt(kArchivedTokens, seed), reply, seed);
  }
  // Expects the reply of a fresh reading, and returns the tokens that were cached.
  static int cached_in(Engine& engine, Request request) {
    const KeptReply reply = run_alone(engine, request);
    request.cache = false;
    EXPECT_TRUE(same_reply(run_alone(engine, request), reply));
    return reply.outcome.cached_tokens;
  }
  static int cached_after_start(const EngineOptions& options, const Request& request) {
    Engine engine(backend(), model(), options);
    return cached_in(engine, request);
  }

 private:
  ScratchFolder scratch_;
};

TEST_P(Archive, GivesBackWhatTheDeviceEvicted) {
  for (const double entries : {0, 8}) {
    Engine engine(backend(), model(), in_host(entries));
    for (const int seed : {1, 2, 3}) EXPECT_EQ(cached_in(engine, request_of(seed)), 0);
    EXPECT_EQ(cached_in(engine, request_of(1)), entries > 0 ? restorable() : 0);
    EXPECT_EQ(engine.stats().restored_tokens, entries > 0 ? restorable() : 0);
  }
}

TEST_P(Archive, KeepsToItsCapAndDropsTheOldest) {
  Engine engine(backend(), model(), in_host(3));
  for (int seed = 1; seed <= 8; ++seed) run_alone(engine, request_of(seed, 0));
  EXPECT_LE(engine.stats().host_cache_bytes, gibibytes(gib_of_entries(3)));
  EXPECT_EQ(cached_in(engine, request_of(7)), restorable());
  EXPECT_EQ(cached_in(engine, request_of(1)), 0);
}

TEST_P(Archive, RestoresOnceForRequestsThatComeTogether) {
  cached_after_start(in_folder(), request_of(1));
  Engine engine(backend(), model(), in_folder());
  const std::vector<KeptReply> replies = run_together(engine, {request_of(1), request_of(1), request_of(1)});
  for (const KeptReply& reply : replies) {
    EXPECT_TRUE(same_reply(replies.front(), reply));
    EXPECT_GE(reply.outcome.cached_tokens, restorable());
  }
  EXPECT_EQ(engine.stats().restored_tokens, restorable());
}

TEST_P(Archive, LastsAcrossARestartUnderTheSameWeightsAndSalt) {
  EXPECT_EQ(cached_after_start(in_folder(), request_of(1)), 0);
  EXPECT_EQ(fs::status(folder()).permissions(), fs::perms::owner_all);
  for (const fs::path& file : files())
    EXPECT_EQ(fs::status(file).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(cached_after_start(in_folder(), request_of(1)), restorable());

  Request salted = request_of(1);
  salted.cache_salt = "another";
  EXPECT_EQ(cached_after_start(in_folder(), salted), 0);
  EngineOptions retrained = in_folder();
  retrained.weights_identity = "another toy";
  EXPECT_EQ(cached_after_start(retrained, request_of(1)), 0);
}

TEST_P(Archive, TakesADamagedFileForAMissAndWritesItAgain) {
  const std::vector<std::function<void(const fs::path&)>> damages = {
      [](const fs::path& file) { fs::resize_file(file, fs::file_size(file) - 1); },
      [](const fs::path& file) { std::fstream(file).seekp(100) << "damage"; },
      [&](const fs::path& file) {
        fs::copy_file(files()[file == files()[0] ? 1 : 0], file, fs::copy_options::overwrite_existing);
      },
      [](const fs::path& file) { fs::remove(file); }};
  cached_after_start(in_folder(), request_of(1, 0));
  for (const auto& damage : damages) {
    for (const fs::path& file : files()) {
      damage(file);
      EXPECT_LT(cached_after_start(in_folder(), request_of(1, 0)), restorable()) << file;
    }
  }
  EXPECT_EQ(cached_after_start(in_folder(), request_of(1)), restorable());
}

TEST_P(Archive, KeepsTheFolderToItsCapAndLeavesOtherFiles) {
  fs::create_directories(folder());
  std::ofstream(folder() / "notes.prefix") << "mine";
  EngineOptions options = in_folder();
  options.prompt_cache_dir_gib = gib_of_entries(2.5);
  for (int seed = 1; seed <= 6; ++seed) cached_after_start(options, request_of(seed, 0));
  size_t total = 0;
  for (const fs::path& file : files()) total += fs::file_size(file);
  EXPECT_LE(total, gibibytes(options.prompt_cache_dir_gib) + 4);
  EXPECT_TRUE(fs::exists(folder() / "notes.prefix"));
  EXPECT_EQ(cached_after_start(options, request_of(6)), restorable());
  EXPECT_EQ(cached_after_start(options, request_of(1)), 0);
}

TEST_P(Archive, ServesOnWhenTheDiskTakesNothing) {
  model();
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit tiny{100, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tiny);
  const int cached = cached_after_start(in_folder(), request_of(1));
  setrlimit(RLIMIT_FSIZE, &before);
  static_cast<void>(std::signal(SIGXFSZ, handler));
  EXPECT_EQ(cached, 0);
  EXPECT_TRUE(files().empty());
  EXPECT_EQ(cached_after_start(in_folder(), request_of(1)), 0);
}

INSTANTIATE_TEST_SUITE_P(Toys, Archive, testing::Values(kFlashToy, kLlamaToy));

TEST(ReadingCost, PricesAPromptByPassesOfItsWidth) {
  ReadingCost cost;
  EXPECT_EQ(cost.seconds(100), HUGE_VAL);
  cost.observe(30, 0.015);
  cost.observe(8192, 0.32768);
  cost.observe(8192, 5);
  EXPECT_DOUBLE_EQ(cost.seconds(20), 0.01);
  EXPECT_NEAR(cost.seconds(32768), 1.31 * 1.25, 0.01);
}

}  // namespace
}  // namespace lockstep
