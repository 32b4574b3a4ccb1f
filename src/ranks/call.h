// What rank 0 asks of the others: each call that its engine makes of its own device, weights, ops and model. They hold
// no policy, and only rank 0's draws are read.
#pragma once

#include <array>
#include <bit>

#include "models/model.h"

namespace lockstep {

// Raise it with any change to what passes between ranks.
inline constexpr int kRankCallsVersion = 1;

// Each kind uses a few of the fields, and some are followed by lists.
struct RankCall {
  enum class Kind : int32_t {
    // These return rows, which later calls may point into.
    kForward,
    kAbsorb,
    kStartChain,
    kStepChain,
    kFinishForward,

    kOpenForward,
    kReserve,
    kPrepare,
    kPrepareAhead,
    kRunTower,
    kCallLargestPicture,
    kBringAdapter,
    kDropAdapters,
    kLoad,
    kUnload,

    kDescribe,
    kAllocate,
    kFree,
    kUpload,
    kCopy,
    kUploadShares,
    kDownloadShares,
    kWait,
    kForget,
    kNothing,

    // These take work. Each time that rank 0's device calls it, its calls come between kBegin and kEnd. Then kDone.
    kReplay,
    kRecord,
    kProfile,
    kReserveScratch,
    kBegin,
    kEnd,
    kDone,

    kMakeSubset,
    kFillSubset,
    kMakeScreen,

    kGather,
    kLinear,
    kScreenLogits,
    kSample,
    kAccept,
    kExtend,
  };
  static constexpr size_t kResults = static_cast<size_t>(Kind::kOpenForward);

  Kind kind = Kind::kDone;
  std::array<int32_t, 5> numbers{};
  uint64_t size = 0;  // or a key
  void* to = nullptr;
  void* table = nullptr;
  const void* from = nullptr;
  RowsView in;
  RowsView out;
  Batch batch;
  Chain chain;
  Sampling sampling;

  // Gives each pointer what `change` makes of its bits.
  template <typename Change>
  void change_pointers(const Change& change) {
    const auto apply = [&]<typename... T>(T*&... pointers) {
      ((pointers = pointers == nullptr ? nullptr : std::bit_cast<T*>(change(std::bit_cast<uintptr_t>(pointers)))), ...);
    };
    apply(to, table, from, in.data, out.data, chain.draws, chain.source_rows, chain.rules, chain.results, chain.rivals);
    for (Batch* own : {&batch, &chain.batch})
      apply(own->rows, own->segments, own->memory.slots, own->memory.log, own->memory.pages, own->memory.page_table);
    apply(sampling.draws, sampling.rules, sampling.rows, sampling.adjustments, sampling.masks, sampling.column_tokens,
          sampling.drawn, sampling.top);
  }
};

// A pointer travels as the number of a region, from 1 on, and an offset in it. The first regions are the rows that each
// kind of call returned last, and the others are buffers.
inline constexpr int kRegionShift = 44;

// The answer to kDescribe.
struct RankRoom {
  size_t free_bytes = 0;
  size_t host_free_bytes = 0;
};

// What must be equal in the models that the ranks have loaded.
struct RankShape {
  size_t slot_bytes = 0;
  size_t page_bytes = 0;
  bool has_mtp = false;

  bool operator==(const RankShape&) const = default;
};

inline RankShape shape_of(const Model& model) {
  return {model.info().lane_bytes.slot, model.info().lane_bytes.page, model.info().has_mtp};
}

}  // namespace lockstep
