// Rank 0's side of the calls.
#pragma once

#include <map>
#include <mutex>

#include "ranks/call.h"
#include "ranks/team.h"

namespace lockstep {

// Has the other ranks do as this one does. Any thread may use it.
class Caller {
 public:
  explicit Caller(Team& team) : team_(team) {}

  Team& team() { return team_; }
  Links& links() { return team_.links(); }
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(mutex_); }
  // Within a call that the others make for themselves, and within a dry run, nothing is sent.
  [[nodiscard]] bool is_silent() const { return is_silent_; }

  void silently(const std::function<void()>& work);
  // Sends the call and then its lists, and runs `own` silently. If that throws, the ranks are lost.
  void mirror(RankCall call, const std::function<void()>& own, const std::function<void()>& send_lists = {});
  RowsView mirror_rows(const RankCall& call, const std::function<RowsView()>& own);
  // `own` gets work that has the others run theirs.
  void mirror_work(const RankCall& call, const std::function<void()>& work,
                   const std::function<void(const std::function<void()>&)>& own);
  // For destructors: it never throws.
  void tell(const RankCall& call);

  // The others allocate as much, and free it when this one is.
  Buffer mirror_buffer(Buffer own);
  // The model's rows are gone.
  void forget_results() { results_ = {}; }

 private:
  struct Region {
    uintptr_t start = 0;
    size_t size_bytes = 0;
    uint32_t number = 0;

    [[nodiscard]] bool holds(uintptr_t address) const { return address >= start && address - start <= size_bytes; }
  };

  [[nodiscard]] uintptr_t travelling(uintptr_t address) const;
  void in_step(const std::function<void()>& work);

  Team& team_;
  std::recursive_mutex mutex_;
  bool is_silent_ = false;
  std::array<Region, RankCall::kResults> results_;
  std::map<uintptr_t, Region> buffers_;
  std::vector<uint32_t> free_numbers_;
};

}  // namespace lockstep
