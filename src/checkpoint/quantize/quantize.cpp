#include "checkpoint/quantize/quantize.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>

#include "base/error.h"
#include "base/progress.h"
#include "base/workers.h"
#include "checkpoint/formats/safetensors.h"
#include "checkpoint/integrity/file_hash.h"
#include "checkpoint/quantize/encoders.h"
#include "checkpoint/quantize/quantize_layout.h"
#include "checkpoint/settings/tokenizer_files.h"

namespace lockstep {
namespace {

constexpr int64_t kPieceWeights = int64_t{1} << 18;
// Global scales take a first reading. A batch this small is still in the file cache for the second.
constexpr int64_t kBatchWeights = int64_t{1} << 28;

// Rows of a conversion that one thread takes at a time.
struct RowPiece {
  const Conversion& of;
  int64_t first_row = 0;
  int64_t rows = 0;

  [[nodiscard]] std::span<const std::byte> stored() const {
    const size_t row_bytes = of.columns * element_bytes(of.source->type);
    return {of.source->bytes.mapped + (of.source_row + first_row) * row_bytes, rows * row_bytes};
  }

  [[nodiscard]] std::vector<float> values() const {
    const std::byte* data = stored().data();
    std::vector<float> values(rows * of.columns);
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = float_at(data, of.source->type, i);
      if (!std::isfinite(values[i])) fail("tensor {}: expected finite numbers, found {}", of.source_name, values[i]);
    }
    return values;
  }
};

class Converter {
 public:
  Converter(CheckpointWriter& writer, const QuantizeOptions& options, size_t total_bytes, const std::atomic<bool>& stop)
      : writer_(writer), options_(options), stop_(stop), progress_("Quantizing", total_bytes) {}

  // No two batches may share a `joined` name.
  void convert_batch(std::span<const Conversion> batch) {
    std::vector<RowPiece> pieces;
    for (const Conversion& conversion : batch) {
      const int64_t step = ceil_div(kPieceWeights, conversion.columns);
      for (int64_t row = 0; row < conversion.rows; row += step) {
        pieces.push_back({conversion, row, std::min(step, conversion.rows - row)});
      }
    }
    largest_.clear();
    for_each_on_all_cores(pieces.size(), [&](size_t index) { measure(pieces[index]); });
    std::set<std::string_view> written;
    for (const Conversion& conversion : batch) {
      if (conversion.global_scale.empty() || !written.insert(conversion.global_scale).second) continue;
      const float scale = global_scale(conversion);
      writer_.write(conversion.global_scale, 0, std::as_bytes(std::span(&scale, 1)));
    }
    for_each_on_all_cores(pieces.size(), [&](size_t index) {
      convert(pieces[index]);
      const std::lock_guard lock(mutex_);
      done_bytes_ += pieces[index].stored().size();
      progress_.show(done_bytes_);
    });
  }

 private:
  void stop_if_asked() const {
    if (stop_) fail("interrupted; nothing was written");
  }

  void measure(const RowPiece& piece) {
    stop_if_asked();
    if (piece.of.global_scale.empty()) return;
    const float largest = largest_magnitude(piece.values());
    const std::lock_guard lock(mutex_);
    largest_[piece.of.joined] = std::max(largest_[piece.of.joined], largest);
  }

  // The largest weight takes the largest code.
  [[nodiscard]] float global_scale(const Conversion& conversion) const {
    constexpr float kLeastGlobalScale = 0x1p-80F;
    const float reach = conversion.encoding == Encoding::kNvfp4 ? kLargestE2m1 * kLargestE4m3 : kLargestE4m3;
    return std::max(largest_.at(conversion.joined) / reach, kLeastGlobalScale);
  }

  void convert(const RowPiece& piece) {
    stop_if_asked();
    const Conversion& to = piece.of;
    const auto write = [&](const std::string& tensor, const auto& items) {
      const std::span<const std::byte> bytes = std::as_bytes(std::span(items));
      if (!tensor.empty())
        writer_.write(tensor, (to.output_row + piece.first_row) * (bytes.size() / piece.rows), bytes);
    };
    if (to.encoding == Encoding::kCopy) return write(to.output, piece.stored());
    const std::vector<float> values = piece.values();
    if (to.encoding == Encoding::kAddOne) {
      std::vector<Bf16> sums(values.size());
      std::ranges::transform(values, sums.begin(), [](float value) { return to_bf16(1 + value); });
      return write(to.output, sums);
    }
    const size_t groups = values.size() / options_.group();
    const bool has_nibbles = options_.format == QuantizedFormat::kNvfp4 || options_.format == QuantizedFormat::kAffine4;
    std::vector<uint8_t> codes(has_nibbles ? values.size() / 2 : values.size());
    if (to.encoding == Encoding::kAffine) {
      std::vector<Bf16> scales(groups);
      std::vector<Bf16> biases(groups);
      encode_affine(values, options_.affine_bits(), options_.group(), codes.data(), scales.data(), biases.data());
      write(to.scales, scales);
      write(to.biases, biases);
    } else {
      std::vector<uint8_t> scales(groups);
      if (to.encoding == Encoding::kNvfp4) encode_nvfp4(values, global_scale(to), codes.data(), scales.data());
      if (to.encoding == Encoding::kMxfp8) encode_mxfp8(values, codes.data(), scales.data());
      if (to.encoding == Encoding::kFp8) encode_fp8(values, global_scale(to), codes.data());
      write(to.scales, scales);
    }
    write(to.output, codes);
  }

  CheckpointWriter& writer_;
  const QuantizeOptions& options_;
  const std::atomic<bool>& stop_;
  std::mutex mutex_;
  ProgressBar progress_;
  size_t done_bytes_ = 0;
  std::map<std::string, float> largest_;  // by `joined`
};

// What other programs read beside the weights, and the terms that the weights came under.
void copy_companions(const std::filesystem::path& source, const CheckpointWriter& writer) {
  for (const char* name :
       {"tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json",
        "special_tokens_map.json", "chat_template.jinja", "chat_template.json", "generation_config.json",
        "preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json", "LICENSE", "LICENSE.txt",
        "LICENSE.md", "NOTICE", kDefaultTemplateFile, kToolTemplateFile}) {
    if (std::filesystem::is_regular_file(source / name)) writer.write_file(name, map_file(source / name).text());
  }
}

}  // namespace

QuantizeReport quantize_checkpoint(const std::filesystem::path& source, const std::filesystem::path& out,
                                   const QuantizeOptions& options, const std::atomic<bool>& stop) {
  const TensorStore tensors = open_safetensors(source);
  const QuantizedLayout layout(tensors, Config(read_text(source / "config.json"), "config.json"), options);
  if (layout.report().quantized_weights == 0) {
    fail("nothing to quantize: no matrix's width is a multiple of {}", options.group());
  }
  CheckpointWriter writer(out, layout.headers(), options.shard_bytes);
  copy_companions(source, writer);
  if (!options.is_affine()) writer.write_file("hf_quant_config.json", layout.modelopt_json());

  Converter converter(writer, options, layout.report().source_bytes, stop);
  for (std::span<const Conversion> rest = layout.conversions(); !rest.empty();) {
    size_t count = 0;
    for (int64_t weights = 0;
         count < rest.size() && (weights < kBatchWeights || rest[count].joined == rest[count - 1].joined); ++count) {
      weights += rest[count].rows * rest[count].columns;
    }
    converter.convert_batch(rest.first(count));
    rest = rest.subspan(count);
  }
  for (MappedFiles::File* file : files_behind(tensors.memory())) expect_unchanged(*file);
  writer.finish(layout.config_json());
  return layout.report();
}

}  // namespace lockstep
