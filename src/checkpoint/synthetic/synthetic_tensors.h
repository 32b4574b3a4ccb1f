#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/tensors.h"

namespace lockstep {

// Adds recipes to a store, in each stored format, whose values have a given deviation around zero. A tensor's seed
// follows from its name.
class RecipeWriter {
 public:
  explicit RecipeWriter(TensorStore& store) : store_(store) {}

  // Adds `recipe` as it is.
  void add(const std::string& name, ElementType type, Shape shape, const Recipe& recipe);
  // BF16 or F32.
  void normal(const std::string& name, ElementType type, Shape shape, double deviation, double mean = 0);
  void integers(const std::string& name, const std::vector<int64_t>& values);

  // The deviation is met within 5%: the scales are powers of two.
  void mxfp8(const std::string& module, int rows, int columns, double deviation);
  // Codes and scales. The deviation is up to the global scale.
  void nvfp4(const std::string& module, int rows, int columns, bool compressed_scales);
  void nvfp4_global_scale(const std::string& module, double deviation);
  void block_fp8(const std::string& module, int rows, int columns, double deviation);
  // Four bits in groups of 32. Modules with the same `seed` hold the same values.
  void affine4(const std::string& module, const std::string& seed, int rows, int columns, double deviation);
  // Of a GGUF type whose blocks start with their F16s.
  void blocks(const std::string& module, const std::string& seed, std::string_view type, int rows, int columns,
              double deviation);
  void trellis(const std::string& module, int bits, int rows, int columns, double deviation);

 private:
  TensorStore& store_;
  std::map<BlockType, std::pair<double, double>> unit_blocks_;  // the scale and the offset for a deviation of 1
};

Recipe normal_recipe(const std::string& seed_name, ElementType type, double deviation, double mean = 0);

}  // namespace lockstep
