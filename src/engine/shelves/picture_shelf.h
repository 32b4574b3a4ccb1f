#pragma once

#include <list>
#include <span>
#include <string>
#include <vector>

#include "engine/round/workspace.h"
#include "engine/sequence.h"

namespace lockstep {

// Takes the pictures that prompts are about to read through the tower, and knows where their rows lie. New rows
// follow the last ones round the tower's shelf, and wait for any that a prompt can read without further help.
class PictureShelf {
 public:
  explicit PictureShelf(Workspace& workspace);

  // Works for up to so many seconds, for the oldest of `reading` first. Returns whether it had anything to do.
  bool work(std::span<Sequence* const> reading, double seconds);
  // The rows that a pass may take of a prompt. None while its next pass is soon to be longer.
  [[nodiscard]] int readable_rows(const Sequence& sequence) const;
  // Where each picture starts that the next `rows` of a prompt meet.
  [[nodiscard]] std::vector<int> places(const Sequence& sequence, int rows) const;

  [[nodiscard]] uint64_t encoded() const { return encoded_; }

 private:
  struct Entry {
    std::string digest;
    std::string salt;  // or the time of a reply would tell what others have sent
    int first = 0;
    int end = 0;
  };
  struct Job {
    PicturePtr picture;  // null while there is none
    Entry entry;
    int piece = 0;
  };

  [[nodiscard]] static bool holds(const Entry& entry, const Sequence& sequence, const PlacedPicture& placed);
  [[nodiscard]] const Entry* find(const Sequence& sequence, const PlacedPicture& placed) const;
  // The first picture of the unread ones that is not on the shelf; null if there is none.
  [[nodiscard]] const PlacedPicture* first_lacking(const Sequence& sequence) const;
  [[nodiscard]] bool is_awaited_by(const Sequence& sequence) const;
  bool start_job(std::span<Sequence* const> reading);
  bool make_room(std::span<Sequence* const> reading, int first, int end);

  Backend backend_;
  Model& model_;
  const Tower* tower_;
  int pass_rows_;
  std::list<Entry> entries_;
  int next_row_ = 0;
  Job job_;
  uint64_t encoded_ = 0;
};

}  // namespace lockstep
