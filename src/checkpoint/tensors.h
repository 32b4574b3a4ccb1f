#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/hash_map.h"
#include "checkpoint/files.h"
#include "checkpoint/source.h"

namespace lockstep {

enum class ElementType : uint8_t {
  kBf16,
  kF16,
  kF32,
  kF64,
  kE4m3,
  kE5m2,
  kE8m0,
  kBool,
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kU64,
  kI64,
  kBlocks,  // of a GGUF file
};

// Names are those of safetensors.
std::optional<ElementType> find_element_type(std::string_view name);
std::string_view element_name(ElementType type);
size_t element_bytes(ElementType type);

inline constexpr std::array<std::string_view, 3> kTowerPrefixes = {"model.visual.", "vision_tower.",
                                                                   "model.vision_tower."};

using Shape = std::vector<int64_t>;
std::string format_shape(const Shape& shape);
bool same_shape(Shape a, Shape b);  // but for dimensions of 1

struct Tensor {
  ElementType type = ElementType::kU8;
  Shape shape;
  ByteSource bytes;  // its size follows from the type and the shape
  BlockType block = BlockType::kPlain;
  RowOrder row_order;
  bool has_dealt_heads = false;  // of DeltaNet's out_proj: see DeltaNet::deals_heads

  [[nodiscard]] size_t bytes_of(size_t elements) const;
};

struct NamedTensor {
  std::string name;
  Tensor tensor;
  bool used = false;
};

// A checkpoint's tensors by name. It remembers which were taken, so that none is passed over in silence. Threads may
// take different tensors at once.
class TensorStore {
 public:
  using Group = std::vector<NamedTensor>;

  TensorStore() = default;
  explicit TensorStore(std::vector<Group> groups);
  TensorStore(TensorStore&&) = default;
  TensorStore& operator=(TensorStore&&) = default;
  ~TensorStore() = default;

  void add(std::string name, Tensor tensor);
  void add_copy(std::string name, ElementType type, Shape shape, std::span<const std::byte> bytes);
  void replace(const std::string& name, Tensor tensor);
  // `new_name` returns nothing for a tensor that keeps its name.
  void rename(std::optional<std::string> (*new_name)(std::string_view));
  // Keeps memory alive that tensors point into.
  void keep(Mapping memory) { memory_.push_back(std::move(memory)); }

  // For a store whose shards are headers followed by zeros. What only the tensors' bytes can decide is then not
  // refused.
  void set_headers_only() { is_headers_only_ = true; }
  [[nodiscard]] bool is_headers_only() const { return is_headers_only_; }
  // How tensors named `qweight` are packed, which only the config can tell.
  void set_qweight_packing(AffinePacking packing) { qweight_packing_ = packing; }
  [[nodiscard]] std::optional<AffinePacking> qweight_packing() const { return qweight_packing_; }

  [[nodiscard]] const Tensor* find(std::string_view name) const;
  [[nodiscard]] bool has(std::string_view name) const { return find(name) != nullptr; }
  [[nodiscard]] bool has_prefix(std::string_view prefix) const;
  [[nodiscard]] std::vector<std::string> names() const;  // sorted

  // These mark the tensor as used. Each throws an Error that names it if it is missing or not as expected. Shapes
  // are compared without their dimensions of 1.
  const Tensor& take(const std::string& name);
  const Tensor& take(const std::string& name, const Shape& shape);
  const Tensor& take(const std::string& name, const Shape& shape, ElementType type);
  std::vector<float> take_floats(const std::string& name, const Shape& shape);  // from BF16, F16, F32 or blocks
  std::vector<int64_t> take_integers(const std::string& name, const Shape& shape);

  [[nodiscard]] std::vector<std::string_view> unused() const;
  // Throws an Error that names a tensor which is neither used nor of a kind that a text model does without.
  void expect_all_used() const;

  // Where the host can read each of `sources`: in place, or in memory that is filled now and lives with the store.
  std::vector<const std::byte*> on_host(std::span<const ByteSource> sources);

  [[nodiscard]] const std::vector<Mapping>& memory() const { return memory_; }  // all that is kept
  // Of each tensor's name, type and shape, and samples of the contents: enough only for generated weights.
  [[nodiscard]] uint64_t hash() const;

 private:
  void enter(NamedTensor& entry);
  void enter_all();

  std::vector<Group> groups_;  // none grows, so their tensors stay in place
  HashMap<std::string_view, NamedTensor*> entries_;
  std::vector<Mapping> memory_;
  bool is_headers_only_ = false;
  std::optional<AffinePacking> qweight_packing_;
};

// Copies out.size() bytes of `source`, starting at `offset`, which is a multiple of 8.
void read_bytes(const ByteSource& source, size_t offset, std::span<std::byte> out);

// Element `index` of BF16, F16 or F32 data.
float float_at(const std::byte* data, ElementType type, size_t index);
// Throws an Error unless the tensor is one of those three.
void expect_floats(const std::string& name, const Tensor& tensor);

// The same on every machine and in every version: seeds and identities are made of it.
uint64_t hash_bytes(std::string_view bytes, uint64_t seed = 0);

}  // namespace lockstep
