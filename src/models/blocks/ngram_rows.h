#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/table_reader.h"
#include "models/activations.h"
#include "models/weight_loader.h"

namespace lockstep {

// The host's part of the n-gram embedding: it hashes each token with those before it, gathers those rows of the table
// and sends them to the backend.
//
// Two staging buffers take turns. While a pass reads from one, the rows expected in the next are gathered into the
// other, and are sent from there if the guess was right.
class NgramRows {
 public:
  NgramRows(WeightLoader& loader, const std::string& prefix);

  [[nodiscard]] int width() const { return static_cast<int>(head_sizes_.size()) * table_.width(); }
  [[nodiscard]] int longest_gram() const { return static_cast<int>(multipliers_.size()); }
  [[nodiscard]] RowsView on_backend(int count) const { return on_backend_.first(count); }

  void reserve(Allocator& allocator, ActivationMemory& memory, int rows);
  void prepare(Device& device, std::span<const SegmentTokens> segments);
  void prepare_ahead(std::span<const SegmentTokens> segments);

 private:
  // Rows that were gathered ahead, and the tokens that they depend on.
  struct Guess {
    int position = 0;
    int staged_row = 0;
    std::vector<Token> tokens;
  };
  struct Upload {
    int row = 0;
    int staged_row = 0;
    int rows = 0;
  };

  [[nodiscard]] std::vector<Token> deciding_tokens(const SegmentTokens& segment) const;
  // Lists the table's rows for the segment's, past the first `skipped`.
  void want(const SegmentTokens& segment, int skipped);
  void gather_wanted();
  [[nodiscard]] int next_staged_row() const {
    return staged_rows_ + static_cast<int>(wanted_.size() / head_sizes_.size());
  }
  [[nodiscard]] Bf16* staged(int row) const { return staging_.at(turn_).data<Bf16>() + int64_t{row} * width(); }

  Token end_of_text_;
  int heads_per_gram_;
  std::vector<int64_t> multipliers_;
  std::vector<int64_t> head_sizes_;
  std::vector<int64_t> head_offsets_;
  HostTable table_;
  std::optional<TableReader> reader_;  // from the first gather on

  RowsView on_backend_;
  std::array<Buffer, 2> staging_;  // each has room for a pass's guessed rows and then all of its true ones
  size_t turn_ = 0;
  int staged_rows_ = 0;
  std::vector<Guess> guesses_;
  std::vector<int64_t> wanted_;
  std::vector<Upload> uploads_;
};

}  // namespace lockstep
