#include "models/blocks/ngram_rows.h"

#include <algorithm>

#include "base/error.h"
#include "base/host_memory.h"

namespace lockstep {
namespace {

constexpr int kLongestGram = 8;

int ngram_heads(const Config& config) {
  const int longest = config.count("ngram_size", {}, kLongestGram);
  if (longest < 2) config.refuse("ngram_size", "2 or more");
  const int heads = (longest - 1) * config.count("heads_per_ngram");
  if (config.size("ple_embed_dim") % heads != 0 || config.size("ple_embed_dim") % kRowAlignment != 0) {
    config.refuse("ple_embed_dim", fmt::format("a multiple of {} and of the {} n-gram heads", kRowAlignment, heads));
  }
  return heads;
}

Token read_end_of_text(const Config& config) {
  const std::vector<int> ids = config.integers("eos_token_id");
  if (ids.empty()) config.refuse("eos_token_id", "the id that resets the n-gram history");
  return ids.front();
}

}  // namespace

NgramRows::NgramRows(WeightLoader& loader, const std::string& prefix)
    : end_of_text_(read_end_of_text(loader.config())),
      heads_per_gram_(loader.config().count("heads_per_ngram")),
      multipliers_(loader.tensors().take_integers(prefix + "layer_multipliers", {loader.config().size("ngram_size")})),
      head_sizes_(loader.tensors().take_integers(prefix + "ngram_heads_vocab_sizes", {ngram_heads(loader.config())})),
      head_offsets_(loader.tensors().take_integers(prefix + "ngram_heads_offsets", {std::ssize(head_sizes_)})),
      table_(loader.tensors(), prefix + "ngram_embedding",
             loader.config().size("ple_embed_dim") / ngram_heads(loader.config()), head_offsets_) {
  for (size_t head = 0; head < head_sizes_.size() && !loader.tensors().is_headers_only(); ++head) {
    const int64_t size = head_sizes_[head];
    const int64_t offset = head_offsets_[head];
    if (size < 1 || offset < 0 || size > table_.rows() - offset) {
      fail("tensor {}ngram_heads_offsets: head {} takes {} rows from row {}, and the ngram_embedding shards hold {}",
           prefix, head, size, offset, table_.rows());
    }
  }
  loader.count_host_table(table_.size_bytes(), longest_gram() - 1);
  if (loader.is_loading()) table_.open(loader.tensors());
}

void NgramRows::reserve(Allocator& allocator, ActivationMemory& memory, int rows) {
  on_backend_ = memory.rows(allocator, rows, width());
  for (Buffer& buffer : staging_) buffer = allocator.allocate_staging(size_t{2} * rows * width() * sizeof(Bf16));
  wanted_.reserve(rows * head_sizes_.size());
  guesses_.clear();
  staged_rows_ = 0;
}

std::vector<Token> NgramRows::deciding_tokens(const SegmentTokens& segment) const {
  return segment.with_history(longest_gram() - 1);
}

void NgramRows::want(const SegmentTokens& segment, int skipped) {
  for (size_t position = segment.size() - segment.rows + skipped; position < segment.size(); ++position) {
    uint64_t hash = static_cast<uint64_t>(segment[position]) * multipliers_[0];
    bool has_ended = false;
    size_t head = 0;
    for (size_t back = 1; back < multipliers_.size(); ++back) {
      has_ended = has_ended || back > position || segment[position - back] == end_of_text_;
      hash ^= static_cast<uint64_t>(has_ended ? end_of_text_ : segment[position - back]) * multipliers_[back];
      for (int i = 0; i < heads_per_gram_; ++i, ++head) {
        const int64_t rest = static_cast<int64_t>(hash) % head_sizes_[head];
        wanted_.push_back(head_offsets_[head] + (rest < 0 ? rest + head_sizes_[head] : rest));
      }
    }
  }
}

void NgramRows::gather_wanted() {
  if (wanted_.empty()) return;
  // Not at load: only now have the weights and the memory plan taken their share of the host's memory.
  if (!reader_) reader_.emplace(table_).warm(host_memory().available_bytes);
  reader_->gather(wanted_, staged(staged_rows_));
  staged_rows_ = next_staged_row();
  wanted_.clear();
}

void NgramRows::prepare(Device& device, std::span<const SegmentTokens> segments) {
  uploads_.clear();
  const auto send = [&](int row, int staged_row, int rows) {
    if (rows == 0) return;
    Upload* last = uploads_.empty() ? nullptr : &uploads_.back();
    if (last != nullptr && last->row + last->rows == row && last->staged_row + last->rows == staged_row) {
      last->rows += rows;
    } else {
      uploads_.push_back({row, staged_row, rows});
    }
  };
  for (const SegmentTokens& segment : segments) {
    if (segment.first_row + segment.rows > on_backend_.count) {
      fail("prepare: expected at most {} rows, found {}", on_backend_.count, segment.first_row + segment.rows);
    }
    int ready = 0;
    for (const Guess& guess : guesses_) {
      if (guess.position + segment.rows != std::ssize(segment)) continue;
      const std::vector<Token> tokens = deciding_tokens(segment);
      const auto differing = std::ranges::mismatch(tokens, guess.tokens).in1;
      ready = std::max(0, segment.rows - static_cast<int>(tokens.end() - differing));
      send(segment.first_row, guess.staged_row, ready);
      if (ready > 0) break;
    }
    send(segment.first_row + ready, next_staged_row(), segment.rows - ready);
    want(segment, ready);
  }
  gather_wanted();
  for (const Upload& upload : uploads_) {
    device.upload(on_backend_.row(upload.row), staged(upload.staged_row), sizeof(Bf16) * upload.rows * width());
  }
  turn_ = 1 - turn_;
  staged_rows_ = 0;
  guesses_.clear();
}

void NgramRows::prepare_ahead(std::span<const SegmentTokens> segments) {
  for (const SegmentTokens& segment : segments) {
    if (next_staged_row() + segment.rows > on_backend_.count) continue;
    guesses_.push_back({static_cast<int>(segment.size()) - segment.rows, next_staged_row(), deciding_tokens(segment)});
    want(segment, 0);
  }
  gather_wanted();
  if (reader_) reader_->confirm();
}

}  // namespace lockstep
