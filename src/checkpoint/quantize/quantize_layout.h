// What each tensor of a checkpoint becomes in a published layout, and what its config then says.
#pragma once

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/quantize/quantize.h"

namespace lockstep {

enum class Encoding { kCopy, kAddOne, kNvfp4, kMxfp8, kFp8, kAffine };

// Rows of one source tensor, on their way to rows of `output` and of its scales.
struct Conversion {
  std::string source_name;
  const Tensor* source = nullptr;
  int64_t source_row = 0;
  int64_t rows = 0;
  int64_t columns = 1;
  Encoding encoding = Encoding::kCopy;
  std::string output;
  int64_t output_row = 0;
  std::string scales;
  std::string biases;
  std::string global_scale;
  // Matrices that are multiplied as one share their global scale, and so have the same name here.
  std::string joined;
};

class QuantizedLayout {
 public:
  QuantizedLayout(const TensorStore& tensors, const Config& config, const QuantizeOptions& options);

  [[nodiscard]] const std::vector<TensorHeader>& headers() const { return headers_; }
  // Those with the same `joined` follow each other.
  [[nodiscard]] const std::vector<Conversion>& conversions() const { return conversions_; }
  [[nodiscard]] const QuantizeReport& report() const { return report_; }
  [[nodiscard]] std::string config_json() const;
  [[nodiscard]] std::string modelopt_json() const;  // hf_quant_config.json

 private:
  void add_tensor(const std::string& name, const Tensor& tensor);
  void add_vector(const std::string& name, const Tensor& tensor);
  void add_expert(Conversion matrix, const std::string& mlp, int64_t expert, const std::string& part);
  // With `experts` above 0, `module` is a stack of that many and this is one of them.
  void add_matrix(Conversion matrix, const std::string& module, int64_t experts = 0);
  [[nodiscard]] bool stays_wide(const std::string& module) const;
  [[nodiscard]] std::string layout_name(const std::string& name) const;
  void declare(const std::string& name, ElementType type, Shape shape);

  Config config_;
  QuantizeOptions options_;
  std::string model_type_;
  std::set<std::string> declared_;
  std::set<std::string> wide_modules_;
  std::vector<TensorHeader> headers_;
  std::vector<Conversion> conversions_;
  QuantizeReport report_;
};

}  // namespace lockstep
