// An input is pairs of a place and a byte, in decimal, to change in a small model's file. An input that starts with
// GGUF is the file as it is.
#include "checkpoint/gguf/gguf.h"

#include <cstring>
#include <sstream>

#include "checkpoint/gguf/container.h"
#include "fuzz/fuzz.h"

namespace lockstep {
namespace {

class GgufWriter {
 public:
  void key(std::string_view name, std::string_view value) { start_key(name, 8).text(keys_, value); }
  void key(std::string_view name, uint32_t value) { start_key(name, 4).put(keys_, value); }
  void key(std::string_view name, std::initializer_list<std::string_view> values) {
    start_key(name, 9).put(keys_, uint32_t{8});
    put(keys_, uint64_t{values.size()});
    for (const std::string_view value : values) text(keys_, value);
  }

  // Each takes 1 KiB.
  void tensor(std::string_view name, uint32_t type, std::initializer_list<uint64_t> sizes) {
    text(tensors_, name);
    put(tensors_, static_cast<uint32_t>(sizes.size()));
    for (const uint64_t size : sizes) put(tensors_, size);
    put(tensors_, type);
    put(tensors_, 1024 * tensor_count_++);
  }

  [[nodiscard]] size_t data_bytes() const { return 1024 * (tensor_count_ + 1); }
  [[nodiscard]] std::string header() const {
    std::string bytes = "GGUF";
    put(bytes, uint32_t{3});
    put(bytes, tensor_count_);
    put(bytes, key_count_);
    return bytes + keys_ + tensors_;
  }

 private:
  template <typename Number>
  static void put(std::string& to, Number value) {
    to.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  static void text(std::string& to, std::string_view value) {
    put(to, uint64_t{value.size()});
    to += value;
  }
  GgufWriter& start_key(std::string_view name, uint32_t type) {
    ++key_count_;
    text(keys_, name);
    put(keys_, type);
    return *this;
  }

  std::string keys_;
  std::string tensors_;
  uint64_t key_count_ = 0;
  uint64_t tensor_count_ = 0;
};

// It has a tensor of each kind that is cut, reordered or copied.
GgufWriter small_gguf() {
  GgufWriter file;
  file.key("general.architecture", "qwen4exp");
  for (const char* name : {"context_length",
                           "attention.head_count",
                           "attention.layer_norm_rms_epsilon",
                           "expert_used_count",
                           "expert_feed_forward_length",
                           "ssm.state_size",
                           "ssm.conv_kernel",
                           "hyper_connection.count",
                           "hyper_connection.low_rank",
                           "attention.indexer.head_count",
                           "attention.indexer.key_length",
                           "attention.indexer.top_k",
                           "nextn_predict_layers",
                           "ple.heads_per_ngram",
                           "ple.conv_kernel",
                           "ple.eos_token_id",
                           "ple.layer_multipliers",
                           "ple.head_vocab_sizes",
                           "ple.head_offsets",
                           "embedding_length_per_layer_input"}) {
    file.key(fmt::format("qwen4exp.{}", name), 1);
  }
  for (const char* name : {"block_count", "expert_count", "ssm.group_count", "ple.ngram_size"})
    file.key(fmt::format("qwen4exp.{}", name), 2);
  for (const char* name : {"embedding_length", "ssm.time_step_rank", "ssm.inner_size"})
    file.key(fmt::format("qwen4exp.{}", name), 4);
  file.key("qwen4exp.ple.layers", uint32_t{0});
  file.key("tokenizer.ggml.model", "gpt2");
  file.key("tokenizer.ggml.pre", "smollm");
  file.key("tokenizer.ggml.tokens", {"a", "b", "ab"});
  file.key("tokenizer.ggml.merges", std::initializer_list<std::string_view>{"a b"});
  file.key("tokenizer.ggml.eos_token_id", 2);
  file.tensor("token_embd.weight", 12, {256, 3});
  file.tensor("output_hc_norm.weight", 21, {256});
  file.tensor("blk.0.attn_qkv_gate.weight", 8, {32, 12});
  file.tensor("blk.0.ssm_conv1d.weight", 1, {4, 8});
  file.tensor("blk.0.ssm_a", 0, {4});
  file.tensor("blk.0.ffn_gate_up_exps.weight", 40, {64, 2, 2});
  file.tensor("blk.0.ffn_gate_up_exps.scale", 0, {2});
  file.tensor("blk.1.attn_qkv.weight", 30, {4, 12});
  file.tensor("blk.1.nextn.eh_proj.weight", 30, {8, 4});
  return file;
}

}  // namespace

void fuzz_gguf(std::string_view input) {
  static const GgufWriter small = small_gguf();
  std::string bytes(input);
  if (!input.starts_with("GGUF")) {
    bytes = small.header();
    std::istringstream changes{std::string(input)};
    for (size_t place = 0, byte = 0; changes >> place >> byte;) bytes[place % bytes.size()] = static_cast<char>(byte);
    bytes.resize(bytes.size() + small.data_bytes());
  }
  // From the heap, where the sanitizer sees a read past its end.
  const auto owner = std::make_shared<std::vector<std::byte>>(bytes.size());
  std::memcpy(owner->data(), bytes.data(), bytes.size());
  const Mapping file{{owner, owner->data()}, bytes.size()};
  const bool is_part = is_part_of_gguf_header(bytes);
  std::optional<CheckpointContents> contents = unless_refused(
      [&] { return read_gguf({.model = "a.gguf"}, {}, "a", [&](const auto& /*path*/) { return Mapping(file); }); });
  require(contents || input != "unchanged\n", "the small model opens");
  if (!contents) return;
  require(!is_part, "a file that opens has a whole header");
  for (const std::string& name : contents->tensors.names()) {
    const Tensor& tensor = contents->tensors.take(name);
    size_t count = 1;
    for (const int64_t size : tensor.shape) count *= static_cast<size_t>(size);
    require(tensor.bytes_of(count) == tensor.bytes.size_bytes, "the shape gives the size", name);
    unless_refused([&] { return contents->tensors.take_floats(name, tensor.shape); });
  }
}

}  // namespace lockstep
