#pragma once

#include <string>
#include <vector>

#include "media/picture.h"
#include "models/activations.h"

namespace lockstep {

class WeightLoader;

// Makes a picture's rows. It works on one picture at a time, in pieces, between which other passes may run.
class Tower {
 public:
  // Null unless the checkpoint has a tower that is wanted.
  static std::unique_ptr<Tower> load(WeightLoader& loader);
  Tower(WeightLoader& loader, const std::string& prefix, int most_rows);

  [[nodiscard]] int most_rows() const { return most_rows_; }  // of a picture
  // Room for the rows of a few pictures, which op::Embed reads.
  [[nodiscard]] RowsView shelf() const { return shelf_; }

  // A piece takes about `patches` through half a block.
  void reserve(Allocator& allocator, ActivationMemory& memory, int patches);
  // The ops of the largest picture, for Ops::reserve_scratch.
  void call_largest(Ops& ops) const;

  [[nodiscard]] int pieces(const Picture& picture) const;
  // Queues a piece. They go in order, and the last ones write the picture's rows to the shelf, from `shelf_row` on.
  void run(const Backend& backend, const Picture& picture, int piece, int shelf_row) const;

 private:
  struct Biased {
    MatrixPtr matrix;
    Buffer bias;
  };
  struct Block {
    LayerNorm norm1;
    Biased qkv;
    Biased proj;
    LayerNorm norm2;
    Biased fc1;
    Biased fc2;
  };

  void run_stage(Ops& ops, Patches patches, int frames, int stage, int shelf_row) const;

  int most_rows_;
  int width_;
  bool channels_last_ = false;
  int table_side_ = 0;
  TowerHeads heads_;
  Biased patch_embed_;
  Buffer pos_embed_;
  std::vector<Block> blocks_;
  LayerNorm merger_norm_;
  Biased merger_fc1_;
  Biased merger_fc2_;

  uint8_t* pixels_ = nullptr;
  RowsView residual_;  // these three are of a whole picture
  RowsView pending_;
  RowsView turned_;
  RowsView input_;  // these two, of a piece
  BlockScratch hidden_;
  RowsView shelf_;
};

}  // namespace lockstep
