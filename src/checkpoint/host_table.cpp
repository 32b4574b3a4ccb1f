#include "checkpoint/host_table.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "checkpoint/blocks/blocks.h"
#include "checkpoint/formats/matrices.h"

namespace lockstep {
namespace {

constexpr size_t kByteValues = 256;
constexpr size_t kShardSources = 3;

// Out of line, GCC finds that it has no effect and drops the call.
[[gnu::always_inline]] inline void prefetch_bytes(const std::byte* data, size_t size_bytes) {
  constexpr size_t kLineBytes = 64;
  for (size_t offset = 0; offset < size_bytes; offset += kLineBytes) __builtin_prefetch(data + offset);
  if (size_bytes > 0) __builtin_prefetch(data + size_bytes - 1);
}

MatrixSource take_whole_shard(TensorStore& tensors, const std::string& module, int64_t rows, int width,
                              WeightFormat format) {
  if (rows < 1 || rows > INT32_MAX) fail("tensor {}.weight: expected 1 to {} rows, found {}", module, INT32_MAX, rows);
  MatrixSource shard = take_matrix(tensors, module, static_cast<int>(rows), width);
  if (shard.format != format) {
    fail("tensor {}.weight: expected {} as in the first shard, found {}", module, format_name(format),
         format_name(shard.format));
  }
  return shard;
}

}  // namespace

HostTable::HostTable(TensorStore& tensors, const std::string& module, int width, std::span<const int64_t> head_starts)
    : width_(width), head_starts_(head_starts.begin(), head_starts.end()) {
  if (tensors.has(module + ".trellis") || tensors.has(module + ".shard_0.trellis")) {
    take_rings(tensors, module);
    return;
  }
  const bool whole = tensors.has(module + ".weight");
  const char* word = tensors.has(module + ".0.weight") ? "" : "shard_";
  const auto shard = [&](size_t index) { return whole ? module : fmt::format("{}.{}{}", module, word, index); };
  const std::string first = shard(0) + ".weight";
  type_ = tensors.take(first).type;
  block_ = tensors.take(first).block;
  code_bytes_ = tensors.take(first).bytes_of(width);
  if (type_ == ElementType::kBlocks) {
    if (tensors.has(module + ".weight_scale_2")) block_scale_ = take_scale(tensors, module + ".weight_scale_2");
  } else if (type_ == ElementType::kU8) {
    if (width % kNvfp4Group != 0) fail("tensor {}: NVFP4 needs a multiple of 16 columns, found {}", first, width);
    code_bytes_ = width / 2;
    scale_bytes_ = width / kNvfp4Group;
  } else if (type_ == ElementType::kE4m3) {
    const Tensor* scales = tensors.find(first + "_scale");
    if (scales != nullptr && element_bytes(scales->type) == 1) scale_bytes_ = ceil_div(width, kMxfp8Group);
  } else if (type_ != ElementType::kU32) {
    expect_floats(first, tensors.take(first));
  }
  take_shard(tensors, shard(0));
  for (size_t index = 1; !whole && tensors.has(shard(index) + ".weight"); ++index) take_shard(tensors, shard(index));
  tabulate_values(tensors, module);
}

void HostTable::take_shard(TensorStore& tensors, const std::string& module) {
  const std::string name = module + ".weight";
  const Shape& stored = tensors.take(name).shape;
  const int64_t rows = stored.empty() ? 1 : stored.front();
  shard_starts_.push_back(shard_starts_.back() + rows);
  if (type_ == ElementType::kU32) {
    take_affine_shard(tensors, module, rows);
    return;
  }
  const Tensor& codes = tensors.take(name, {rows, type_ == ElementType::kU8 ? width_ / 2 : width_}, type_);
  ByteSource scales;
  if (type_ == ElementType::kU8) {
    scales = tensors.take(name + "_scale", {rows, width_ / kNvfp4Group}, ElementType::kE4m3).bytes;
  } else if (scale_bytes_ > 0) {
    scales = take_whole_shard(tensors, module, rows, width_, WeightFormat::kMxfp8).scales;
  }
  sources_.insert(sources_.end(), {codes.bytes, scales, ByteSource{}});
}

void HostTable::take_affine_shard(TensorStore& tensors, const std::string& module, int64_t rows) {
  const MatrixSource shard = take_whole_shard(tensors, module, rows, width_, WeightFormat::kAffine);
  if (sources_.empty()) {
    code_bytes_ = shard.codes.size_bytes / rows;
    scale_bytes_ = bias_bytes_ = shard.scales.size_bytes / rows;
    scale_type_ = shard.scale_type;
  }
  if (shard.scale_type != scale_type_ || shard.codes.size_bytes != rows * code_bytes_ ||
      shard.scales.size_bytes != rows * scale_bytes_) {
    fail("tensor {}.weight: expected the bits, the group and the type of scales that the first shard has", module);
  }
  sources_.insert(sources_.end(), {shard.codes, shard.scales, shard.biases});
}

// A row is an F16 scale, and a ring of one symbol for each column.
void HostTable::take_rings(TensorStore& tensors, const std::string& module) {
  type_ = ElementType::kI16;
  const bool whole = tensors.has(module + ".trellis");
  const auto shard = [&](size_t index) {
    return whole ? module + ".trellis" : fmt::format("{}.shard_{}.trellis", module, index);
  };
  const Shape& first = tensors.take(shard(0)).shape;
  const int64_t halves = first.size() == 2 ? std::min<int64_t>(first.back(), INT32_MAX) : 0;
  const int64_t bits = 16 * (halves - 1) / width_;
  if (bits < 1 || bits > 8 || bits * width_ != 16 * (halves - 1))
    fail("tensor {}: expected a scale and {} symbols of 1 to 8 bits a row, found the shape {}", shard(0), width_,
         format_shape(first));
  code_bytes_ = 2 * halves;
  for (size_t index = 0; index == 0 || (!whole && tensors.has(shard(index))); ++index) {
    const Shape& shape = tensors.take(shard(index)).shape;
    const int64_t rows = shape.empty() ? 1 : shape.front();
    sources_.insert(sources_.end(),
                    {tensors.take(shard(index), {rows, halves}, type_).bytes, ByteSource{}, ByteSource{}});
    shard_starts_.push_back(shard_starts_.back() + rows);
  }
  if (head_starts_.empty() || !std::ranges::is_sorted(head_starts_))
    fail("tensor {}.head_offsets: expected them in rising order", module);
  head_biases_ = tensors.take_floats(module + ".head_bias", {std::ssize(head_starts_), width_});
}

// A value's state has its own symbol in the lowest bits, and those before it above.
void HostTable::decode_ring(RowPlace row, Bf16* out) const {
  const float scale = scale_at(row.codes, ScaleType::kF16, 0);
  const auto bits = static_cast<int>((code_bytes_ - 2) * 8 / width_);
  uint32_t state = 0;
  for (int at = -15; at < width_; ++at) {
    state = state << bits | affine_code(row.codes + 2, bits, at >= 0 ? at : (at + 16 * width_) % width_);
    if (at >= 0) out[at] = to_bf16(mul1_value(state & 0xFFFF) * scale + row.head_bias[at]);
  }
}

void HostTable::tabulate_values(TensorStore& tensors, const std::string& module) {
  if (type_ != ElementType::kU8 && type_ != ElementType::kE4m3) return;
  const bool nvfp4 = type_ == ElementType::kU8;
  if (!nvfp4 && scale_bytes_ > 0) {
    for (size_t pair = 0; pair < kByteValues * kByteValues; ++pair) {
      values_.push_back(
          to_bf16(e4m3_to_float(static_cast<uint8_t>(pair)) * e8m0_to_float(static_cast<uint8_t>(pair >> 8))));
    }
    return;
  }
  const float global_scale = take_scale(tensors, module + (nvfp4 ? ".weight_scale_2" : ".weight_scale"));
  for (size_t byte = 0; byte < kByteValues; ++byte) {
    const float value = e4m3_to_float(static_cast<uint8_t>(byte));
    if (!nvfp4) values_.push_back(to_bf16(value * global_scale));
    for (size_t codes = 0; nvfp4 && codes < kByteValues; ++codes) {
      for (const size_t code : {codes, codes >> 4}) {
        values_.push_back(to_bf16(e2m1_to_float(static_cast<uint8_t>(code)) * value * global_scale));
      }
    }
  }
}

void HostTable::open(TensorStore& tensors) {
  places_ = tensors.on_host(sources_);
  std::ranges::for_each(ranges(), expect_random_reads);
}

std::vector<std::span<const std::byte>> HostTable::ranges() const {
  std::vector<std::span<const std::byte>> ranges;
  ranges.reserve(places_.size());
  for (size_t i = 0; i < places_.size(); ++i) ranges.emplace_back(places_[i], sources_[i].size_bytes);
  return ranges;
}

HostTable::RowPlace HostTable::locate(int64_t row) const {
  const auto shard = static_cast<size_t>(std::ranges::upper_bound(shard_starts_, row) - shard_starts_.begin() - 1);
  const auto index = static_cast<size_t>(row - shard_starts_[shard]);
  const std::byte* const* starts = &places_[kShardSources * shard];
  RowPlace place{starts[0] + index * code_bytes_, starts[1] + index * scale_bytes_, starts[2] + index * bias_bytes_};
  if (!head_biases_.empty()) {
    const auto later = std::upper_bound(head_starts_.begin() + 1, head_starts_.end(), row);
    place.head_bias = &head_biases_[(later - head_starts_.begin() - 1) * width_];
  }
  prefetch_bytes(place.codes, code_bytes_);
  prefetch_bytes(place.scales, scale_bytes_);
  prefetch_bytes(place.biases, bias_bytes_);
  return place;
}

void HostTable::read_ahead(RowPlace row) const {
  start_reading({row.codes, code_bytes_});
  start_reading({row.scales, scale_bytes_});
  start_reading({row.biases, bias_bytes_});
}

void HostTable::decode_affine(RowPlace row, Bf16* out) const {
  const auto bits = static_cast<int>(code_bytes_ * 8 / width_);
  const size_t groups = scale_bytes_ / scale_type_bytes(scale_type_);
  const size_t columns = width_ / groups;
  for (size_t group = 0; group < groups; ++group) {
    const float scale = scale_at(row.scales, scale_type_, group);
    const float bias = scale_at(row.biases, scale_type_, group);
    for (size_t i = group * columns; i < (group + 1) * columns; ++i) {
      out[i] = to_bf16(scale * static_cast<float>(affine_code(row.codes, bits, i)) + bias);
    }
  }
}

void HostTable::decode_block_row(RowPlace row, Bf16* out) const {
  std::array<float, 256> values{};  // whole blocks of every type
  for (size_t first = 0; std::cmp_less(first, width_); first += values.size()) {
    const std::span<float> own = std::span(values).first(std::min(values.size(), width_ - first));
    decode_blocks(block_, row.codes + block_bytes(block_, first), own);
    std::ranges::transform(own, out + first, [&](float value) { return to_bf16(value * block_scale_); });
  }
}

void HostTable::decode(RowPlace row, Bf16* out) const {
  if (type_ == ElementType::kBlocks) {
    decode_block_row(row, out);
  } else if (type_ == ElementType::kI16) {
    decode_ring(row, out);
  } else if (type_ == ElementType::kBf16) {
    std::memcpy(out, row.codes, code_bytes_);
  } else if (type_ == ElementType::kU8) {
    const Bf16* values = values_.data();
    for (size_t group = 0; group < scale_bytes_; ++group) {
      const Bf16* pairs = values + 2 * kByteValues * std::to_integer<size_t>(row.scales[group]);
#pragma GCC unroll 8
      for (int i = 0; i < kNvfp4Group; i += 2, out += 2) {
        std::memcpy(out, pairs + 2 * std::to_integer<size_t>(*row.codes++), 2 * sizeof(Bf16));
      }
    }
  } else if (type_ == ElementType::kU32) {
    decode_affine(row, out);
  } else if (type_ == ElementType::kE4m3 && scale_bytes_ > 0) {
    for (size_t group = 0; group < scale_bytes_; ++group) {
      const Bf16* values = &values_[kByteValues * std::to_integer<size_t>(row.scales[group])];
      for (int i = 0; i < kMxfp8Group; ++i) *out++ = values[std::to_integer<size_t>(*row.codes++)];
    }
  } else if (type_ == ElementType::kE4m3) {
    for (int i = 0; i < width_; ++i) out[i] = values_[std::to_integer<size_t>(row.codes[i])];
  } else {
    for (int i = 0; i < width_; ++i) out[i] = to_bf16(float_at(row.codes, type_, i));
  }
}

}  // namespace lockstep
