#include "engine/cache/prefix_archive.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/fingerprint.h"
#include "ops/arithmetic_version.h"

namespace lockstep {
namespace {

using PieceState = PrefixPiece::State;

constexpr size_t kTimedBytes = size_t{16} << 20;    // fewer say nothing about a rate
constexpr size_t kMostStepBytes = size_t{1} << 30;  // are restored between two rounds
constexpr size_t kMostReadyBytes = size_t{4} << 30;
constexpr double kMostWaitSeconds = 10;
// Copies hold up the rounds, so they must cost a small part of what reading did. A request has several snapshots.
constexpr double kPageWorth = 4;
constexpr double kSnapshotWorth = 32;

// Without drafts, the MTP layer's part of the pages is never written.
std::string root_name(const Workspace& workspace, const EngineOptions& options) {
  const DeviceInfo device = workspace.device.info();
  const LayerBytes& bytes = workspace.model.info().lane_bytes;
  return sha256_hex(fmt::format("{} {} {} {} {} {} {} {}", options.weights_identity, kArithmeticVersion, device.backend,
                                device.generation, bytes.slot, bytes.page, window_drafts(options) > 0,
                                workspace.backend.place.ranks));
}

}  // namespace

PrefixArchive::PrefixArchive(Workspace& workspace, const EngineOptions& options)
    : device_(workspace.device),
      ranks_(workspace.backend.place.ranks),
      memory_(workspace.store.memory()),
      root_(root_name(workspace, options)),
      archives_all_(options.archives_all),
      blocks_(device_, ranks_ * memory_.page_bytes, workspace.plan.host_cache_bytes) {
  if (options.prompt_cache_dir.empty() || blocks_.most() == 0) return;
  if (options.weights_identity.empty()) fail("a folder of prefixes needs the identity of the weights");
  folder_.emplace(options.prompt_cache_dir, gibibytes(options.prompt_cache_dir_gib));
}

void PrefixArchive::describe(EngineStats& stats) const {
  stats.host_cache_bytes = blocks_.used() * blocks_.block_bytes();
  stats.disk_cache_bytes = folder_ ? folder_->size_bytes() : 0;
  stats.restored_tokens += restored_tokens_;
}

void PrefixArchive::expect(size_t size_bytes) {
  if (blocks_.most() > 0) blocks_.expect(std::min(size_bytes, kMostReadyBytes) / blocks_.block_bytes());
}

bool PrefixArchive::is_stored(const std::string& name) const {
  const auto found = by_name_.find(name);
  return (found != by_name_.end() && (*found->second)->state != PieceState::kLost) || (folder_ && folder_->has(name));
}

std::string PrefixArchive::name_before(const PrefixKey& key, std::span<const std::string> pages) const {
  return pages.empty() ? sha256_hex(root_ + key.salt()) : pages.back();
}

std::vector<std::string> PrefixArchive::page_names(const PrefixKey& key, int length) const {
  std::vector<std::string> names;
  for (int first = 0; first + kPageTokens <= length; first += kPageTokens)
    names.push_back(sha256_hex(name_before(key, names) + key.spelling(first, kPageTokens)));
  return names;
}

// It starts with the name of its last whole page, so that a sorted map finds the ends that follow a page.
std::string PrefixArchive::end_name(const PrefixKey& key, std::span<const std::string> pages, int length) const {
  const std::string before = name_before(key, pages.first(length / kPageTokens));
  const int rest = length % kPageTokens;
  return fmt::format("{}-{}-{}", before, rest, sha256_hex(before + key.spelling(length - rest, rest)));
}

int PrefixArchive::longest_end(const PrefixKey& key, std::span<const std::string> pages, int held, int limit) const {
  int longest = 0;
  for (auto count = static_cast<int>(pages.size()); count >= held / kPageTokens && longest == 0; --count) {
    const std::string start = name_before(key, pages.first(count)) + "-";
    std::vector<std::string> ends;
    add_names_starting(by_name_, start, ends);
    if (folder_) folder_->add_names(start, ends);
    for (const std::string& name : ends) {
      uint8_t rest = 0;
      std::from_chars(name.data() + start.size(), name.data() + name.size(), rest);
      const int length = count * kPageTokens + rest % kPageTokens;
      if (length > longest && length <= limit && name == end_name(key, pages, length) && is_stored(name))
        longest = length;
    }
  }
  return longest;
}

std::vector<std::span<std::byte>> PrefixArchive::device_parts(size_t index, int length, int slot,
                                                              std::span<const int> pages) const {
  const size_t block = memory_.page_bytes;
  std::vector<std::span<std::byte>> parts;
  if (std::cmp_less(index, pages_for(length))) parts.emplace_back(memory_.pages + block * pages[index], block);
  if (std::cmp_less(index, length / kPageTokens)) return parts;
  for (size_t at = 0; at < memory_.slot_bytes; at += block)
    parts.emplace_back(memory_.slots + memory_.slot_bytes * slot + at, std::min(block, memory_.slot_bytes - at));
  return parts;
}

std::shared_ptr<PrefixPiece> PrefixArchive::make_piece(const std::string& name,
                                                       std::span<const std::span<std::byte>> shape) {
  for (auto piece = pieces_.begin(); !blocks_.has(shape.size());) {
    if (piece == pieces_.end()) return nullptr;
    const PieceState state = (*piece)->state;
    const bool is_busy = piece->use_count() > 1 || state == PieceState::kReading || state == PieceState::kWriting;
    piece = is_busy ? std::next(piece) : drop(piece);
  }
  auto piece = std::make_shared<PrefixPiece>();
  piece->name = name;
  for (std::byte* block : blocks_.take(shape.size()))
    piece->parts.emplace_back(block, ranks_ * shape[piece->parts.size()].size());
  by_name_[name] = pieces_.insert(pieces_.end(), piece);
  return piece;
}

PrefixArchive::Pieces::iterator PrefixArchive::drop(Pieces::iterator piece) {
  for (const std::span<std::byte> part : (*piece)->parts) blocks_.give_back(part.data());
  if (const auto named = by_name_.find((*piece)->name); named != by_name_.end() && named->second == piece)
    by_name_.erase(named);
  return pieces_.erase(piece);
}

void PrefixArchive::touch(const std::vector<std::string>& names) {
  for (size_t index = names.size(); index-- > 0;) {
    if (const auto found = by_name_.find(names[index]); found != by_name_.end())
      pieces_.splice(pieces_.end(), pieces_, found->second);
  }
  if (folder_) folder_->touch(names);
}

void PrefixArchive::finish_copies(size_t size_bytes, Instant start) {
  if (size_bytes > 0) device_.wait();
  if (size_bytes >= kTimedBytes)
    copy_bytes_per_second_ += (static_cast<double>(size_bytes) / seconds_since(start) - copy_bytes_per_second_) / 4;
}

bool PrefixArchive::keep(const PrefixKey& key, int length, int slot, std::span<const int> pages) {
  const size_t page_bytes = memory_.page_bytes * pages_for(length);
  const size_t room = std::max(blocks_.most() * blocks_.block_bytes(), folder_ ? folder_->cap_bytes() / 8 * 7 : 0);
  if (blocks_.most() == 0 || ranks_ * (page_bytes + round_up(memory_.slot_bytes, memory_.page_bytes)) > room)
    return true;
  const double weighed = kPageWorth * static_cast<double>(ranks_ * page_bytes) +
                         kSnapshotWorth * static_cast<double>(ranks_ * memory_.slot_bytes);
  if (!archives_all_ && weighed / copy_bytes_per_second_ > reading_.seconds(length)) return true;

  std::vector<std::string> names = page_names(key, length);
  if (memory_.slot_bytes > 0) names.push_back(end_name(key, names, length));
  touch(names);
  std::vector<std::pair<std::shared_ptr<PrefixPiece>, size_t>> made;
  size_t index = 0;
  for (; index < names.size(); ++index) {
    const auto found = by_name_.find(names[index]);
    if (folder_ && found != by_name_.end() && (*found->second)->state == PieceState::kReady &&
        !folder_->has(names[index]))
      folder_->write(**found->second, index);
    if (is_stored(names[index])) continue;
    std::shared_ptr<PrefixPiece> piece = make_piece(names[index], device_parts(index, length, slot, pages));
    if (!piece) break;
    made.emplace_back(std::move(piece), index);
  }

  const Instant start = now();
  size_t copied = 0;
  for (const auto& [piece, at] : made) {
    const std::vector<std::span<std::byte>> from = device_parts(at, length, slot, pages);
    for (size_t part = 0; part < from.size(); ++part)
      device_.download_shares(piece->parts[part].data(), from[part].data(), from[part].size());
    copied += piece->size_bytes();
  }
  finish_copies(copied, start);
  for (const auto& [piece, at] : made) {
    if (folder_) folder_->write(*piece, at);
  }
  if (!made.empty()) touch(names);
  return index == names.size() || !folder_ || folder_->is_failing();
}

std::unique_ptr<Restoration> PrefixArchive::find(const PrefixKey& key, int held, int limit) {
  if (limit <= held || (pieces_.empty() && !folder_)) return nullptr;
  auto found = std::make_unique<Restoration>();
  std::vector<std::string>& names = found->names = page_names(key, limit);
  found->next = held / kPageTokens;
  names.erase(std::find_if_not(names.begin() + held / kPageTokens, names.end(),
                               [&](const std::string& name) { return is_stored(name); }),
              names.end());
  const int length = found->length =
      memory_.slot_bytes > 0 ? longest_end(key, names, held, limit) : static_cast<int>(names.size()) * kPageTokens;
  if (length <= held) return nullptr;
  names.resize(length / kPageTokens);
  if (memory_.slot_bytes > 0) names.push_back(end_name(key, names, length));

  double seconds = 0;
  for (size_t index = found->next; index < names.size(); ++index) {
    const size_t size_bytes =
        memory_.page_bytes + (std::cmp_less(index, length / kPageTokens) ? 0 : memory_.slot_bytes);
    seconds += static_cast<double>(ranks_ * size_bytes) /
               (by_name_.contains(names[index]) ? copy_bytes_per_second_ : disk_bytes_per_second_);
  }
  if (!archives_all_ && seconds > reading_.seconds(length - held)) {
    disk_bytes_per_second_ *= 1.05;  // or a disk that was slow once would never be tried again
    return nullptr;
  }
  found->held_tokens = held;
  touch(names);
  return found;
}

PrefixArchive::Progress PrefixArchive::restore(Restoration& restoration, int slot, std::span<const int> pages) {
  auto& [length, held_tokens, names, next, held, disk_bytes, started] = restoration;
  for (size_t index = next + held.size(); index < names.size(); ++index) {
    if (!is_stored(names[index])) return Progress::kFailed;
    if (const auto found = by_name_.find(names[index]);
        found != by_name_.end() && (*found->second)->state != PieceState::kLost) {
      held.push_back(*found->second);
      continue;
    }
    if (!folder_) return Progress::kFailed;
    std::shared_ptr<PrefixPiece> piece = make_piece(names[index], device_parts(index, length, slot, pages));
    // With nothing of its own under way and no write to wait for, room might never come.
    if (!piece && held.empty() && !folder_->is_writing() && seconds_since(started) > kMostWaitSeconds)
      return Progress::kFailed;
    if (!piece) break;
    folder_->read(*piece);
    disk_bytes += piece->size_bytes();
    held.push_back(std::move(piece));
  }

  const Instant start = now();
  size_t copied = 0;
  const auto has_arrived = [&piece = held] {
    return piece.front()->state == PieceState::kReady || piece.front()->state == PieceState::kWriting;
  };
  for (; !held.empty() && has_arrived() && copied < kMostStepBytes; held.pop_front(), ++next) {
    const std::vector<std::span<std::byte>> to = device_parts(next, length, slot, pages);
    for (size_t part = 0; part < to.size(); ++part)
      device_.upload_shares(to[part].data(), held.front()->parts[part].data(), to[part].size());
    copied += held.front()->size_bytes();
  }
  finish_copies(copied, start);
  if (!held.empty() && held.front()->state == PieceState::kLost) return Progress::kFailed;
  if (next < names.size()) return Progress::kUnderWay;
  if (disk_bytes >= kTimedBytes) disk_bytes_per_second_ = static_cast<double>(disk_bytes) / seconds_since(started);
  restored_tokens_ += length - held_tokens;
  touch(names);
  return Progress::kDone;
}

}  // namespace lockstep
