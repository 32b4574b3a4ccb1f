#include "ranks/caller.h"

#include <optional>

#include "base/error.h"
#include "base/restoring.h"

namespace lockstep {

void Caller::silently(const std::function<void()>& work) {
  const auto held = lock();
  const Restoring silence(is_silent_, true);
  work();
}

uintptr_t Caller::travelling(uintptr_t address) const {
  const auto found = std::ranges::find_if(results_, [&](const Region& region) { return region.holds(address); });
  const auto next = buffers_.upper_bound(address);
  const bool is_in_buffer = next != buffers_.begin() && std::prev(next)->second.holds(address);
  if (!is_in_buffer && found == results_.end()) fail("a call points at memory that the other ranks do not have");
  const Region& region = is_in_buffer ? std::prev(next)->second : *found;
  return uintptr_t{region.number} << kRegionShift | (address - region.start);
}

void Caller::in_step(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    links().lose(fmt::format("rank 0 has failed: {}", error.what()));
    links().expect_working();
  }
}

void Caller::mirror(RankCall call, const std::function<void()>& own, const std::function<void()>& send_lists) {
  const auto held = lock();
  if (is_silent_) return own();
  in_step([&] {
    links().expect_working();
    call.change_pointers([this](uintptr_t address) { return travelling(address); });
    links().send_value(call);
    if (send_lists) send_lists();
    // These only queue small work, and a call that is sent at once always follows.
    const bool can_wait = call.kind >= RankCall::Kind::kGather || call.kind == RankCall::Kind::kUpload ||
                          call.kind == RankCall::Kind::kCopy || call.kind == RankCall::Kind::kNothing;
    if (!can_wait) links().flush();
    std::optional<Links::DeviceWait> waiting;
    if (team_.is_on_gpus()) waiting.emplace(links());
    silently(own);
  });
}

RowsView Caller::mirror_rows(const RankCall& call, const std::function<RowsView()>& own) {
  const auto held = lock();
  RowsView rows;
  mirror(call, [&] { rows = own(); });
  if (is_silent_ || rows.empty()) return rows;
  const auto index = static_cast<uint32_t>(call.kind);
  const auto start = std::bit_cast<uintptr_t>(rows.data);
  // A replayed pass returns nothing, so the rows of an earlier, larger one stay in use.
  const size_t known = results_.at(index).start == start ? results_.at(index).size_bytes : 0;
  results_.at(index) = {start, std::max(known, sizeof(Bf16) * rows.count * rows.stride - 1), index + 1};
  return rows;
}

void Caller::mirror_work(const RankCall& call, const std::function<void()>& work,
                         const std::function<void(const std::function<void()>&)>& own) {
  const auto held = lock();
  if (is_silent_) return own(work);
  mirror(call, [&] {
    own([&] {
      const Restoring heard(is_silent_, false);
      tell({RankCall::Kind::kBegin});
      work();
      tell({RankCall::Kind::kEnd});
      links().flush();
    });
  });
  tell({RankCall::Kind::kDone});
}

void Caller::tell(const RankCall& call) {
  const auto held = lock();
  links().send_value(call);
}

Buffer Caller::mirror_buffer(Buffer own) {
  const auto held = lock();
  if (is_silent_ || !own) return own;
  const auto start = std::bit_cast<uintptr_t>(own.data());
  auto number = static_cast<uint32_t>(RankCall::kResults + buffers_.size() + 1);
  if (!free_numbers_.empty()) {
    number = free_numbers_.back();
    free_numbers_.pop_back();
  }
  buffers_[start] = {start, own.size_bytes() - (own.size_bytes() > 0 ? 1 : 0), number};
  tell({.kind = RankCall::Kind::kAllocate, .numbers = {static_cast<int32_t>(number)}, .size = own.size_bytes()});
  const auto kept = std::make_shared<Buffer>(std::move(own));
  return {kept->data(), kept->size_bytes(), [this, kept, start, number](void* /*data*/) {
            const auto still_held = lock();
            buffers_.erase(start);
            free_numbers_.push_back(number);
            tell({.kind = RankCall::Kind::kFree, .numbers = {static_cast<int32_t>(number)}});
            links().flush();
            *kept = {};
          }};
}

}  // namespace lockstep
