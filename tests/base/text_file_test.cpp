#include "base/text_file.h"

#include <gtest/gtest.h>

#include <string>

#include "base/error.h"

namespace lockstep {
namespace {

using namespace std::string_view_literals;

template <typename Read>
std::string text_or_complaint(Read read) {
  try {
    return std::string(read());
  } catch (const Error& error) {
    return error.what();
  }
}

TEST(TextFile, TakesUtf8AndNamesWhatIsNot) {
  const auto check = [](std::string_view bytes) {
    return text_or_complaint([&] { return checked_text(bytes, "a.txt"); });
  };
  EXPECT_EQ(check(""), "");
  EXPECT_EQ(check("\xEF\xBB\xBFné\r\n"), "né\r\n");
  for (const std::string_view utf16 : {"\xFF\xFEk\0"sv, "\xFE\xFF\0k"sv, "k\0e\0"sv, "\0k\0e"sv}) {
    EXPECT_EQ(check(utf16), "a.txt is not UTF-8 text: it looks like UTF-16. Save it as UTF-8");
  }
  EXPECT_EQ(check("one\ntwo\ncaf\xE9\nfour"), "a.txt is not UTF-8 text: see line 3. Save it as UTF-8");
  EXPECT_EQ(check("one\nhalf \xC3"), "a.txt is not UTF-8 text: see line 2. Save it as UTF-8");
}

TEST(TextFile, NamesAFileThatCannotBeRead) {
  const auto read = [](const char* path) { return text_or_complaint([&] { return read_text_file(path); }); };
  EXPECT_EQ(read("/dev/null"), "");
  EXPECT_EQ(read("no/such.txt"), "cannot read no/such.txt: No such file or directory");
  EXPECT_EQ(read("."), "cannot read .: Is a directory");
  EXPECT_TRUE(read("/dev/zero").starts_with("/dev/zero is not UTF-8 text"));
}

}  // namespace
}  // namespace lockstep
