#include "server/api/responses/item_store.h"

#include <gtest/gtest.h>

namespace lockstep {
namespace {

TEST(ItemStore, DropsWhatWasUsedLongestAgo) {
  const std::string item(1000, 'x');
  ItemStore store(2500);
  store.keep("ada", "a", item);
  store.keep("ada", "b", item);
  EXPECT_EQ(store.find("ada", "a"), item);
  store.keep("ada", "c", item);
  store.keep("ada", "too large", item + item + item);
  EXPECT_TRUE(store.find("ada", "a") && store.find("ada", "c"));
  EXPECT_FALSE(store.find("ada", "b") || store.find("ada", "too large"));
}

TEST(ItemStore, OneOwnerNeitherFindsNorPushesOutAnothersItems) {
  ItemStore store(2500);
  store.keep("ada", "a", "hers");
  EXPECT_FALSE(store.find("bob", "a"));
  for (int i = 0; i < 100; ++i) store.keep("bob", std::to_string(i), std::string(1000, 'x'));
  EXPECT_EQ(store.find("ada", "a"), "hers");
}

}  // namespace
}  // namespace lockstep
