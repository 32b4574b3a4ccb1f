#include "checkpoint/tensors.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <ranges>

#include "base/error.h"
#include "base/workers.h"
#include "checkpoint/blocks/blocks.h"

namespace lockstep {
namespace {

struct ElementFacts {
  std::string_view name;
  size_t size_bytes;
};

// In the order of ElementType.
constexpr std::array<ElementFacts, 16> kElements = {{{"BF16", 2},
                                                     {"F16", 2},
                                                     {"F32", 4},
                                                     {"F64", 8},
                                                     {"F8_E4M3", 1},
                                                     {"F8_E5M2", 1},
                                                     {"F8_E8M0", 1},
                                                     {"BOOL", 1},
                                                     {"U8", 1},
                                                     {"I8", 1},
                                                     {"U16", 2},
                                                     {"I16", 2},
                                                     {"U32", 4},
                                                     {"I32", 4},
                                                     {"U64", 8},
                                                     {"I64", 8}}};

// The vision tower, scales for quantized activations and caches, angles that we compute, the gates of a mixer that has
// no block after it, and what training leaves behind.
bool is_dispensable(std::string_view name) {
  for (const char* ending : {".input_scale", ".input_global_scale", ".k_scale", ".v_scale", ".rotary_emb.inv_freq"}) {
    if (name.ends_with(ending)) return true;
  }
  for (const char* part : {"hyper_connection_mixer.block_inject_weight.", "hashstats_", "token_lookup"}) {
    if (name.find(part) != std::string_view::npos) return true;
  }
  return std::ranges::any_of(kTowerPrefixes, [&](std::string_view prefix) { return name.starts_with(prefix); });
}

uint64_t hash_samples(const ByteSource& source, uint64_t hash) {
  constexpr size_t kSampleBytes = 256;
  const size_t length = std::min(kSampleBytes, source.size_bytes);
  std::array<char, kSampleBytes> sample{};
  for (size_t place = 0; place < 3; ++place) {
    const size_t offset = (source.size_bytes - length) * place / 16 * 8;
    const std::span<std::byte> bytes = std::as_writable_bytes(std::span(sample).first(length));
    if (source.recipe) {
      read_bytes(source, offset, bytes);
    } else {
      copy_mapped({source.mapped + offset, length}, bytes.data());  // a page fault would read its neighbours too
    }
    hash = hash_bytes({sample.data(), length}, hash);
  }
  return hash;
}

}  // namespace

std::optional<ElementType> find_element_type(std::string_view name) {
  const auto* found = std::ranges::find(kElements, name, &ElementFacts::name);
  if (found == kElements.end()) return std::nullopt;
  return static_cast<ElementType>(found - kElements.begin());
}

std::string_view element_name(ElementType type) {
  return type == ElementType::kBlocks ? "blocks" : kElements.at(static_cast<size_t>(type)).name;
}

size_t element_bytes(ElementType type) {
  return type == ElementType::kBlocks ? 0 : kElements.at(static_cast<size_t>(type)).size_bytes;
}

size_t Tensor::bytes_of(size_t elements) const {
  return type == ElementType::kBlocks ? block_bytes(block, elements) : elements * element_bytes(type);
}

std::string format_shape(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += fmt::format("{}{}", text.empty() ? "" : ", ", size);
  return "[" + text + "]";
}

bool same_shape(Shape a, Shape b) {
  std::erase(a, 1);
  std::erase(b, 1);
  return a == b;
}

TensorStore::TensorStore(std::vector<Group> groups) : groups_(std::move(groups)) { enter_all(); }

void TensorStore::enter(NamedTensor& entry) {
  if (!entries_.try_emplace(entry.name, &entry).second) fail("tensor {}: the checkpoint holds it twice", entry.name);
}

void TensorStore::enter_all() {
  size_t count = 0;
  for (const Group& group : groups_) count += group.size();
  entries_.clear();
  entries_.reserve(count);
  for (NamedTensor& entry : std::views::join(groups_)) enter(entry);
}

void TensorStore::add(std::string name, Tensor tensor) {
  enter(groups_.emplace_back().emplace_back(NamedTensor{std::move(name), std::move(tensor)}));
}

void TensorStore::add_copy(std::string name, ElementType type, Shape shape, std::span<const std::byte> bytes) {
  const Mapping memory = map_memory(bytes.size());
  std::ranges::copy(bytes, memory.data.get());
  add(std::move(name), {type, std::move(shape), {memory.data.get(), std::nullopt, bytes.size()}});
  keep(memory);
}

void TensorStore::replace(const std::string& name, Tensor tensor) { entries_.at(name)->tensor = std::move(tensor); }

void TensorStore::rename(std::optional<std::string> (*new_name)(std::string_view)) {
  bool changed = false;
  for (NamedTensor& entry : std::views::join(groups_)) {
    std::optional<std::string> name = new_name(entry.name);
    changed |= name.has_value();
    if (name) entry.name = std::move(*name);
  }
  if (changed) enter_all();
}

const Tensor* TensorStore::find(std::string_view name) const {
  const auto entry = entries_.find(name);
  return entry == entries_.end() ? nullptr : &entry->second->tensor;
}

bool TensorStore::has_prefix(std::string_view prefix) const {
  return std::ranges::any_of(entries_, [&](const auto& entry) { return entry.first.starts_with(prefix); });
}

std::vector<std::string> TensorStore::names() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const auto& entry : entries_) names.emplace_back(entry.first);
  std::ranges::sort(names);
  return names;
}

const Tensor& TensorStore::take(const std::string& name) {
  const auto entry = entries_.find(name);
  if (entry == entries_.end()) fail("tensor {}: missing from the checkpoint", name);
  entry->second->used = true;
  return entry->second->tensor;
}

const Tensor& TensorStore::take(const std::string& name, const Shape& shape) {
  const Tensor& tensor = take(name);
  if (tensor.shape != shape && !same_shape(tensor.shape, shape)) {
    fail("tensor {}: expected the shape {}, found {}", name, format_shape(shape), format_shape(tensor.shape));
  }
  return tensor;
}

const Tensor& TensorStore::take(const std::string& name, const Shape& shape, ElementType type) {
  const Tensor& tensor = take(name, shape);
  if (tensor.type != type) {
    fail("tensor {}: expected {}, found {}", name, element_name(type), element_name(tensor.type));
  }
  return tensor;
}

std::vector<float> TensorStore::take_floats(const std::string& name, const Shape& shape) {
  const Tensor& tensor = take(name, shape);
  if (tensor.type != ElementType::kBlocks) expect_floats(name, tensor);
  std::vector<std::byte> stored(tensor.bytes.size_bytes);
  read_bytes(tensor.bytes, 0, stored);
  if (tensor.type == ElementType::kBlocks) {
    const BlockFacts& facts = facts_of(tensor.block);
    std::vector<float> values(stored.size() / facts.size_bytes * facts.columns);
    decode_blocks(tensor.block, stored.data(), values);
    return values;
  }
  std::vector<float> values(stored.size() / element_bytes(tensor.type));
  for (size_t i = 0; i < values.size(); ++i) values[i] = float_at(stored.data(), tensor.type, i);
  return values;
}

std::vector<int64_t> TensorStore::take_integers(const std::string& name, const Shape& shape) {
  const Tensor& tensor = take(name, shape, ElementType::kI64);
  std::vector<int64_t> values(tensor.bytes.size_bytes / sizeof(int64_t));
  read_bytes(tensor.bytes, 0, std::as_writable_bytes(std::span(values)));
  return values;
}

std::vector<std::string_view> TensorStore::unused() const {
  std::vector<std::string_view> names;
  for (const NamedTensor& entry : std::views::join(groups_)) {
    if (!entry.used) names.push_back(entry.name);
  }
  return names;
}

void TensorStore::expect_all_used() const {
  std::vector<std::string_view> unused = this->unused();
  std::erase_if(unused, is_dispensable);
  if (unused.empty()) return;
  fail("tensor {}{}: not part of the model that config.json describes", std::ranges::min(unused),
       unused.size() > 1 ? fmt::format(" and {} more", unused.size() - 1) : "");
}

std::vector<const std::byte*> TensorStore::on_host(std::span<const ByteSource> sources) {
  constexpr int kMostThreads = 32;
  std::vector<const std::byte*> places;
  std::vector<std::pair<const ByteSource*, std::byte*>> unfilled;
  for (const ByteSource& source : sources) {
    if (source.recipe) {
      keep(map_memory(source.size_bytes));
      unfilled.emplace_back(&source, memory_.back().data.get());
    }
    places.push_back(source.recipe ? unfilled.back().second : source.mapped);
  }
  if (unfilled.empty()) return places;
  Workers(kMostThreads).run(unfilled.size(), 1, [&](size_t first, size_t end) {
    for (const auto& [source, place] : std::span(unfilled).subspan(first, end - first)) {
      read_bytes(*source, 0, {place, source->size_bytes});
    }
  });
  return places;
}

uint64_t TensorStore::hash() const {
  // Each sample may cost a seek, so a checkpoint of many tensors has about this many sampled, chosen by name.
  constexpr size_t kSampledTensors = 512;
  const size_t one_in = entries_.size() / kSampledTensors + 1;
  constexpr int kMostSeekers = 16;
  std::atomic<uint64_t> sum = 0;  // the order of the entries must not count
  std::mutex sampling;
  std::vector<std::pair<const ByteSource*, uint64_t>> sampled;
  Workers workers(kMostSeekers);
  workers.for_each(groups_.size(), groups_.size() / kSampledTensors + 1, [&](size_t group) {
    uint64_t unsampled = 0;
    for (const NamedTensor& entry : groups_[group]) {
      uint64_t hash = hash_bytes(entry.name, static_cast<uint64_t>(entry.tensor.type));
      for (const int64_t size : entry.tensor.shape) hash = recipe_random(hash, static_cast<uint64_t>(size));
      if (hash % one_in == 0) {
        const std::lock_guard lock(sampling);
        sampled.emplace_back(&entry.tensor.bytes, hash);
      } else {
        unsampled += hash;
      }
    }
    sum += unsampled;
  });
  workers.for_each(sampled.size(), 1,
                   [&](size_t index) { sum += hash_samples(*sampled[index].first, sampled[index].second); });
  return sum;
}

void read_bytes(const ByteSource& source, size_t offset, std::span<std::byte> out) {
  if (out.empty()) return;
  if (!source.recipe) {
    std::memcpy(out.data(), source.mapped + offset, out.size());
    return;
  }
  const Recipe recipe = *source.recipe;
  const size_t words = out.size() / 8;
  for (size_t i = 0; i < words; ++i) {
    const uint64_t word = recipe_word(recipe, offset / 8 + i);
    std::memcpy(out.data() + 8 * i, &word, 8);
  }
  const uint64_t last = recipe_word(recipe, offset / 8 + words);
  std::memcpy(out.data() + 8 * words, &last, out.size() % 8);
}

float float_at(const std::byte* data, ElementType type, size_t index) {
  if (type == ElementType::kF32) {
    float value = 0;
    std::memcpy(&value, data + index * sizeof value, sizeof value);
    return value;
  }
  uint16_t bits = 0;
  std::memcpy(&bits, data + index * sizeof bits, sizeof bits);
  return type == ElementType::kBf16 ? to_float(Bf16{bits}) : f16_to_float(bits);
}

void expect_floats(const std::string& name, const Tensor& tensor) {
  if (tensor.type != ElementType::kBf16 && tensor.type != ElementType::kF16 && tensor.type != ElementType::kF32) {
    fail("tensor {}: expected BF16, F16 or F32, found {}", name, element_name(tensor.type));
  }
}

uint64_t hash_bytes(std::string_view bytes, uint64_t seed) {
  uint64_t hash = recipe_random(seed, bytes.size());
  const auto add = [&](size_t size_bytes) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data(), size_bytes);
    bytes.remove_prefix(size_bytes);
    hash = recipe_random(hash, word);
  };
  while (bytes.size() >= 8) add(8);
  if (!bytes.empty()) add(bytes.size());
  return hash;
}

}  // namespace lockstep
