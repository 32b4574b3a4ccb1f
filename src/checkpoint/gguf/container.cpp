#include "checkpoint/gguf/container.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "checkpoint/blocks/blocks.h"

namespace lockstep {
namespace {

constexpr uint64_t kMostGgufEntries = 1 << 16;  // keys, and tensors
constexpr uint64_t kMostListItems = 1 << 21;
constexpr uint64_t kMostGgufNameBytes = 1024;

enum ValueType : uint32_t { kValueF32 = 6, kValueText = 8, kValueList = 9, kValueF64 = 12 };
constexpr std::array<size_t, 13> kValueBytes = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

struct HeaderCutOff : Error {
  using Error::Error;
};

class HeaderReader {
 public:
  explicit HeaderReader(std::string_view bytes) : bytes_(bytes) {}

  [[nodiscard]] size_t position() const { return position_; }
  [[nodiscard]] std::string_view since(size_t start) const { return bytes_.substr(start, position_ - start); }

  std::string_view take(uint64_t count) {
    if (count > kMostGgufHeaderBytes - position_) fail("its header would be over {} MiB", kMostGgufHeaderBytes >> 20);
    if (count > bytes_.size() - position_) throw HeaderCutOff("it is cut off within its header");
    position_ += count;
    return since(position_ - count);
  }

  template <typename Number>
  Number number() {
    Number value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  uint64_t count(uint64_t most, std::string_view what) {
    const auto found = number<uint64_t>();
    if (found > most) fail("expected up to {} {}, found {}", most, what, found);
    return found;
  }

  std::string_view text() { return take(number<uint64_t>()); }
  std::string_view name() { return take(count(kMostGgufNameBytes, "bytes in a name")); }

 private:
  std::string_view bytes_;
  size_t position_ = 0;
};

struct GgufHeader {
  struct Entry {
    std::string_view name;
    Shape shape;
    uint32_t type = 0;
    uint64_t offset = 0;
  };
  std::map<std::string_view, GgufFile::Value, std::less<>> values;
  std::vector<Entry> entries;
  size_t size_bytes = 0;
};

GgufFile::Value read_gguf_value(HeaderReader& in, std::string_view key) {
  GgufFile::Value value{.type = in.number<uint32_t>(), .count = 1};
  value.is_list = value.type == kValueList;
  if (value.is_list) {
    value.type = in.number<uint32_t>();
    value.count = in.count(kMostListItems, fmt::format("items in {}", quoted_text(key)));
  }
  if (value.type >= kValueBytes.size() || value.type == kValueList)
    fail("{} has values of type {}, which is not served", quoted_text(key), value.type);
  const size_t start = in.position();
  in.take(value.count * kValueBytes.at(value.type));
  for (size_t index = 0; value.type == kValueText && index < value.count; ++index) in.text();
  value.bytes = in.since(start);
  return value;
}

GgufHeader::Entry read_gguf_entry(HeaderReader& in) {
  GgufHeader::Entry entry{.name = in.name()};
  const auto rank = in.number<uint32_t>();
  if (rank > 4) fail("tensor {}: expected up to 4 dimensions, found {}", quoted_text(entry.name), rank);
  for (uint32_t index = 0; index < rank; ++index) entry.shape.insert(entry.shape.begin(), in.number<int64_t>());
  entry.type = in.number<uint32_t>();
  entry.offset = in.number<uint64_t>();
  return entry;
}

GgufHeader read_gguf_header(std::string_view bytes) {
  HeaderReader in(bytes);
  if (in.take(4) != "GGUF") fail("it does not start as a GGUF file does");
  if (const auto version = in.number<uint32_t>(); version != 2 && version != 3)
    fail("expected version 2 or 3 of GGUF, little-endian, found {}", version);
  const uint64_t tensors = in.count(kMostGgufEntries, "tensors");
  GgufHeader header;
  for (uint64_t keys = in.count(kMostGgufEntries, "keys"); keys > 0; --keys) {
    const std::string_view key = in.name();
    if (!header.values.emplace(key, read_gguf_value(in, key)).second) fail("it has {} twice", quoted_text(key));
  }
  while (header.entries.size() < tensors) header.entries.push_back(read_gguf_entry(in));
  header.size_bytes = in.position();
  return header;
}

std::string unserved_type(uint32_t id) {
  constexpr std::array<std::pair<uint32_t, const char*>, 10> kKnown = {{{9, "Q8_1"},
                                                                        {15, "Q8_K"},
                                                                        {24, "I8"},
                                                                        {25, "I16"},
                                                                        {26, "I32"},
                                                                        {27, "I64"},
                                                                        {28, "F64"},
                                                                        {34, "TQ1_0"},
                                                                        {35, "TQ2_0"},
                                                                        {41, "Q1_0"}}};
  const auto* known = std::ranges::find(kKnown, id, &std::pair<uint32_t, const char*>::first);
  return known == kKnown.end() ? std::to_string(id) : fmt::format("{} ({})", id, known->second);
}

Tensor describe_gguf_tensor(const GgufHeader::Entry& entry) {
  constexpr int64_t kMostElements = int64_t{1} << 48;
  const std::map<uint32_t, ElementType> plain = {
      {0, ElementType::kF32}, {1, ElementType::kF16}, {30, ElementType::kBf16}, {43, ElementType::kE4m3}};
  Tensor tensor{.type = ElementType::kBlocks, .shape = entry.shape, .block = find_block_type(entry.type)};
  if (tensor.block == BlockType::kPlain) {
    if (!plain.contains(entry.type)) fail("its type {} is not served", unserved_type(entry.type));
    tensor.type = plain.at(entry.type);
  }
  int64_t count = 1;
  for (const int64_t size : entry.shape) {
    if (size < 1 || size > kMostElements / count) fail("its shape {} is out of range", format_shape(entry.shape));
    count *= size;
  }
  if (tensor.block != BlockType::kPlain) {
    const BlockFacts& facts = facts_of(tensor.block);
    if (entry.shape.empty() || entry.shape.back() % facts.columns != 0) {
      fail("{} needs a multiple of {} columns, found the shape {}", facts.name, facts.columns,
           format_shape(entry.shape));
    }
  }
  tensor.bytes.size_bytes = tensor.bytes_of(count);
  return tensor;
}

template <typename Number>
Number item_of(const GgufFile::Value& value, size_t index) {
  Number number{};
  std::memcpy(&number, value.bytes.data() + index * sizeof number, sizeof number);
  return number;
}

}  // namespace

GgufFile::GgufFile(Mapping memory, std::string name) : memory_(std::move(memory)), name_(std::move(name)) {
  GgufHeader header;
  try {
    header = read_gguf_header(memory_.text());
  } catch (const Error& error) {
    fail("{}: {}", name_, error.what());
  }
  values_ = std::move(header.values);
  const int64_t alignment = integer("general.alignment", 32);
  if (alignment > INT32_MAX || !std::has_single_bit(static_cast<uint32_t>(std::max<int64_t>(alignment, 0))))
    refuse("general.alignment", "a power of two");
  // In the order of their bytes, so that any that overlap are neighbours.
  std::ranges::stable_sort(header.entries, {}, &GgufHeader::Entry::offset);
  const size_t start = std::min(round_up<size_t>(header.size_bytes, alignment), memory_.size_bytes);
  const size_t data_bytes = memory_.size_bytes - start;
  size_t end = 0;
  for (const GgufHeader::Entry& entry : header.entries) {
    try {
      Tensor tensor = describe_gguf_tensor(entry);
      if (entry.offset < end) fail("it overlaps the tensor before it");
      if (entry.offset > data_bytes || tensor.bytes.size_bytes > data_bytes - entry.offset)
        fail("it ends past the end of the file, which is cut off or damaged");
      tensor.bytes.mapped = memory_.data.get() + start + entry.offset;
      end = entry.offset + tensor.bytes.size_bytes;
      tensors_.push_back({quoted_text(entry.name), std::move(tensor)});
    } catch (const Error& error) {
      fail("{}: tensor {}: {}", name_, quoted_text(entry.name), error.what());
    }
  }
}

bool GgufFile::has_prefix(std::string_view prefix) const {
  const auto next = values_.lower_bound(prefix);
  return next != values_.end() && next->first.starts_with(prefix);
}

void GgufFile::refuse(std::string_view key, std::string_view expected) const {
  std::string found = "nothing";
  if (const auto entry = values_.find(key); entry != values_.end()) {
    const Value& value = entry->second;
    found = value.is_list              ? fmt::format("a list of {}", value.count)
            : value.type == kValueText ? fmt::format("\"{}\"", quoted_text(value.bytes.substr(sizeof(uint64_t))))
                                       : fmt::format("{}", numbers(key).front());
  }
  fail("{}: {}: expected {}, found {}", name_, key, expected, found);
}

std::vector<int64_t> GgufFile::integers(std::string_view key) const {
  if (!has(key)) return {};
  const Value& value = values_.find(key)->second;
  if (value.type == kValueF32 || value.type == kValueF64 || value.type == kValueText) refuse(key, "integers");
  const size_t each = kValueBytes.at(value.type);
  const auto spare_bits = static_cast<int>(value.type % 2 == 1 ? 64 - 8 * each : 0);  // odd types have a sign
  std::vector<int64_t> all(value.count);
  for (size_t index = 0; index < all.size(); ++index) {
    std::memcpy(&all[index], value.bytes.data() + index * each, each);
    all[index] = all[index] << spare_bits >> spare_bits;
  }
  return all;
}

std::vector<double> GgufFile::numbers(std::string_view key) const {
  if (!has(key)) return {};
  const Value& value = values_.find(key)->second;
  if (value.type != kValueF32 && value.type != kValueF64) {
    const std::vector<int64_t> whole = integers(key);
    return {whole.begin(), whole.end()};
  }
  std::vector<double> all(value.count);
  for (size_t index = 0; index < all.size(); ++index) {
    all[index] = value.type == kValueF64 ? item_of<double>(value, index)
                                         : std::stod(fmt::format("{}", item_of<float>(value, index)));
  }
  return all;
}

std::vector<std::string_view> GgufFile::texts(std::string_view key) const {
  if (!has(key)) return {};
  const Value& value = values_.find(key)->second;
  if (value.type != kValueText) refuse(key, "text");
  HeaderReader in(value.bytes);
  std::vector<std::string_view> all(value.count);
  for (std::string_view& text : all) text = in.text();
  return all;
}

int64_t GgufFile::integer(std::string_view key, std::optional<int64_t> fallback) const {
  if (!has(key) && fallback) return *fallback;
  // A size may be given for each layer.
  const std::vector<int64_t> all = integers(key);
  if (all.empty() || std::ranges::count(all, all.front()) != std::ssize(all)) refuse(key, "one integer");
  return all.front();
}

double GgufFile::number(std::string_view key) const {
  const std::vector<double> all = numbers(key);
  if (all.size() != 1 || !std::isfinite(all.front())) refuse(key, "a finite number");
  return all.front();
}

std::string_view GgufFile::text(std::string_view key, const char* fallback) const {
  if (!has(key) && fallback != nullptr) return fallback;
  const std::vector<std::string_view> all = texts(key);
  if (all.size() != 1) refuse(key, "a string");
  return all.front();
}

bool is_part_of_gguf_header(std::string_view start) {
  try {
    read_gguf_header(start);
  } catch (const HeaderCutOff&) {
    return true;
  } catch (const Error&) {
    return false;
  }
  return false;
}

std::string quoted_text(std::string_view text) {
  constexpr size_t kLongest = 120;
  std::string shown(text.substr(0, kLongest));
  std::ranges::replace_if(
      shown, [](unsigned char letter) { return letter < ' ' || letter > '~'; }, '?');
  return shown;
}

}  // namespace lockstep
