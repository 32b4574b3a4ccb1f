#include "engine/shelves/picture_shelf.h"

#include <algorithm>

#include "models/tower.h"

namespace lockstep {
namespace {

std::span<const PlacedPicture> unread_pictures(const Sequence& sequence) {
  return pictures_from(sequence.request.pictures, sequence.seat.position);
}

}  // namespace

PictureShelf::PictureShelf(Workspace& workspace)
    : backend_(workspace.backend),
      model_(workspace.model),
      tower_(workspace.model.tower()),
      pass_rows_(workspace.round->limits().rows) {}

bool PictureShelf::holds(const Entry& entry, const Sequence& sequence, const PlacedPicture& placed) {
  return entry.digest == placed.picture->digest && entry.salt == sequence.request.cache_salt;
}

const PictureShelf::Entry* PictureShelf::find(const Sequence& sequence, const PlacedPicture& placed) const {
  const auto entry = std::ranges::find_if(entries_, [&](const Entry& one) { return holds(one, sequence, placed); });
  return entry == entries_.end() ? nullptr : &*entry;
}

const PlacedPicture* PictureShelf::first_lacking(const Sequence& sequence) const {
  for (const PlacedPicture& placed : unread_pictures(sequence)) {
    if (find(sequence, placed) == nullptr) return &placed;
  }
  return nullptr;
}

bool PictureShelf::is_awaited_by(const Sequence& sequence) const {
  const PlacedPicture* lacking = first_lacking(sequence);
  return job_.picture && lacking != nullptr && holds(job_.entry, sequence, *lacking);
}

int PictureShelf::readable_rows(const Sequence& sequence) const {
  const PlacedPicture* lacking = first_lacking(sequence);
  const int rows = std::max((lacking != nullptr ? lacking->first : sequence.size()) - sequence.seat.position, 0);
  return rows < pass_rows_ && is_awaited_by(sequence) ? 0 : rows;
}

std::vector<int> PictureShelf::places(const Sequence& sequence, int rows) const {
  std::vector<int> firsts;
  for (const PlacedPicture& placed : unread_pictures(sequence)) {
    if (placed.first >= sequence.seat.position + rows) break;
    firsts.push_back(find(sequence, placed)->first);
  }
  return firsts;
}

bool PictureShelf::work(std::span<Sequence* const> reading, double seconds) {
  if (std::ranges::none_of(reading, [&](const Sequence* one) { return is_awaited_by(*one); })) job_ = {};
  const Instant start = now();
  bool has_worked = false;
  while ((job_.picture || start_job(reading)) && (!has_worked || seconds_since(start) < seconds)) {
    model_.run_tower(backend_, *job_.picture, job_.piece, job_.entry.first);
    backend_.device.wait();
    has_worked = true;
    if (++job_.piece < tower_->pieces(*job_.picture)) continue;
    entries_.push_back(std::exchange(job_, {}).entry);
    ++encoded_;
  }
  return has_worked;
}

bool PictureShelf::start_job(std::span<Sequence* const> reading) {
  const Sequence* oldest = nullptr;
  for (const Sequence* sequence : reading) {
    const PlacedPicture* lacking = first_lacking(*sequence);
    const int rows = readable_rows(*sequence);
    if (lacking != nullptr && rows < pass_rows_ && (oldest == nullptr || sequence->id < oldest->id)) oldest = sequence;
  }
  if (oldest == nullptr) return false;
  const PicturePtr& picture = first_lacking(*oldest)->picture;
  const int first = next_row_ + picture->rows() <= tower_->shelf().count ? next_row_ : 0;
  if (!make_room(reading, first, first + picture->rows())) return false;
  next_row_ = first + picture->rows();
  job_ = {picture, {picture->digest, oldest->request.cache_salt, first, next_row_}};
  return true;
}

bool PictureShelf::make_room(std::span<Sequence* const> reading, int first, int end) {
  const auto is_in_the_way = [&](const Entry& entry) { return entry.first < end && first < entry.end; };
  for (const Sequence* sequence : reading) {
    for (const PlacedPicture& placed : unread_pictures(*sequence)) {
      const Entry* entry = find(*sequence, placed);
      if (entry == nullptr) break;
      if (is_in_the_way(*entry)) return false;
    }
  }
  entries_.remove_if(is_in_the_way);
  return true;
}

}  // namespace lockstep
