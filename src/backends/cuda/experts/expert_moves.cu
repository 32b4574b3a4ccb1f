#include "backends/cuda/experts/expert_moves.h"

#include "backends/cuda/experts/route.cuh"
#include "backends/cuda/launch.cuh"

namespace lockstep::cuda {
namespace {

// What is left of an expert's heat after a pass: half in 34 passes.
constexpr float kHeatKept = 0.98F;
// A trade costs a write over the link. An expert must be so much hotter to earn one, which a single choice seldom does.
constexpr float kTradingHeat = 0.7F;
// A wrong guess holds up a slow link about as long as a right one saves.
constexpr float kLeastRightGuesses = 0.5F;
constexpr int kInGuess = -2;

// From a home: to a slot, whose expert takes the home; or to the transit, whose places follow the slots.
struct Move {
  int16_t home;
  int16_t to;  // kNone: it stays
  bool was_guessed;
};

struct Moves {
  int32_t count;
  Move at[kMostExperts];
};

// `in_transit` is kNone for an expert that is read in its place, or kInGuess.
__device__ void set_offsets(const CachedLayer& layer, int expert, int place, int in_transit) {
#pragma unroll
  for (const CachedBank& bank : layer.banks) {
    const std::byte* start = in_transit == kInGuess ? bank.guessed
                             : in_transit != kNone  ? bank.transit + in_transit * bank.expert_bytes
                             : place < layer.kept   ? bank.slots + place * bank.expert_bytes
                                                    : bank.homes + (place - layer.kept) * bank.expert_bytes;
    bank.offsets[expert] = reinterpret_cast<intptr_t>(start) - reinterpret_cast<intptr_t>(bank.slots);
  }
}

// A thread an expert. The n-th hottest that is missing meets the n-th coldest that may leave.
struct PlaceExperts : Kernel {
  static constexpr int kThreads = kMostExperts;
  static constexpr int kWarps = kThreads / 32;
  struct alignas(16) Shared {
    uint32_t keys[2][kMostExperts];       // of those that are missing, inverted, and of those that may leave
    ExpertState rivals[2][kMostExperts];  // the same by rank
    int counts[2];
    int hits;
    int foreseen;
    int next_guess;  // its rank in its row, times kMostExperts, plus its home
    bool chosen[kMostExperts];
  };
  static constexpr int kMaxSharedBytes = sizeof(Shared) + kWarps * kRoutingBytes;
  CachedLayer layer;
  Routing routing;
  Moves* moves;
  ExpertTraffic* traffic;
  const float* next_logits;  // null: no guess is made
  const ExpertState* next_states;
  ExpertGuess* next_guess;

  [[nodiscard]] Footprint footprint() const {
    return {.writes = {layer.states, layer.banks[0].offsets, layer.banks[1].offsets, moves, traffic, layer.guess,
                       next_guess}};
  }

  __device__ __forceinline__ void route(Shared& shared) const {
    const SharedAddress scratch = shared_base() + sizeof(Shared) + warp_index() * kRoutingBytes;
#pragma unroll 1
    for (int job = warp_index(); job < routing.row_count * (next_logits != nullptr ? 2 : 1); job += kWarps) {
      const bool guesses = job >= routing.row_count;
      const int row = guesses ? job - routing.row_count : job;
      if (!routing.live(row)) continue;
      const int choice = routing.choose(guesses ? next_logits + row * routing.stride : routing.logits_of(row), scratch);
      if (choice != kNone && !guesses) shared.chosen[choice] = true;
      const int home = choice != kNone && guesses ? next_states[choice].place - layer.kept : kNone;
      if (home >= 0) atomicMin(&shared.next_guess, thread_in_warp() * kMostExperts + home);
      __syncwarp();
    }
  }

  __device__ void run(Turn turn) const {
    Shared& shared = *dynamic_shared<Shared>();
    const int expert = thread_index();
    shared.chosen[expert] = false;
    shared.keys[0][expert] = shared.keys[1][expert] = UINT32_MAX;
    if (expert == 0) {
      shared.counts[0] = shared.counts[1] = shared.hits = shared.foreseen = 0;
      shared.next_guess = INT32_MAX;
    }
    __syncthreads();
    turn.wait();
    const bool exists = expert < routing.count;
    ExpertState state = layer.states[exists ? expert : 0];
    const ExpertGuess guess = *layer.guess;
    const float next_right = next_logits != nullptr ? next_guess->right : 0;
    route(shared);
    __syncthreads();

    const bool chosen = shared.chosen[expert];
    const bool is_kept = state.place < layer.kept;
    const bool competes = exists && chosen != is_kept;
    const int side = is_kept ? 1 : 0;
    state.heat = state.heat * kHeatKept + (chosen ? 1.0F : 0.0F);
    const uint32_t key = (bits_of(state.heat) / kMostExperts * kMostExperts + expert) ^ (is_kept ? 0 : INT32_MAX);
    if (competes) shared.keys[side][atomicAdd(&shared.counts[side], 1)] = key;
    if (chosen && is_kept) atomicAdd(&shared.hits, 1);
    const bool is_foreseen = chosen && !is_kept && state.place - layer.kept == guess.home;
    if (is_foreseen) shared.foreseen = 1;
    __syncthreads();

    const int misses = shared.counts[0];
    int rank = 0;
    if (competes && misses > 0) {
      for (int first = 0; first < shared.counts[side]; first += 4) {
        const uint4 others = *reinterpret_cast<const uint4*>(shared.keys[side] + first);
        for (const uint32_t other : {others.x, others.y, others.z, others.w}) rank += other < key ? 1 : 0;
      }
      shared.rivals[side][rank] = state;
    }
    __syncthreads();

    // A trade's write costs less beside a read, so there are no more trades than reads.
    const int arrived = guess.is_fetched ? shared.foreseen : 0;
    const bool trades = competes && rank < min(misses - arrived, shared.counts[1]) &&
                        shared.rivals[0][rank].heat > shared.rivals[1][rank].heat + kTradingHeat;
    const int place = trades ? shared.rivals[1 - side][rank].place : state.place;
    const bool has_arrived = is_foreseen && guess.is_fetched;
    const int in_transit = !chosen || place < layer.kept  ? kNone
                           : has_arrived                  ? kInGuess
                           : rank < layer.transit_experts ? rank
                                                          : kNone;
    if (competes && chosen) {
      const int to = trades ? place : in_transit >= 0 ? layer.kept + in_transit : kNone;
      moves->at[rank] = {static_cast<int16_t>(state.place - layer.kept), static_cast<int16_t>(to), has_arrived};
    }
    if (!exists) return;
    layer.states[expert] = {state.heat, place};
    set_offsets(layer, expert, place, in_transit);
    if (expert != 0) return;
    moves->count = misses;
    add_to(traffic->hits, shared.hits);
    add_to(traffic->misses, misses);
    add_to(traffic->foreseen, arrived);
    const int fetched = misses - arrived + (guess.is_fetched ? 1 : 0);
    add_to(traffic->fetched_bytes, fetched * (layer.banks[0].expert_bytes + layer.banks[1].expert_bytes));
    const float news = guess.home == kNone ? 0 : (static_cast<float>(shared.foreseen) - guess.right) / 32;
    *layer.guess = {kNone, false, guess.right + news};
    if (shared.next_guess == INT32_MAX) return;
    *next_guess = {shared.next_guess % kMostExperts, next_right >= kLeastRightGuesses, next_right};
  }

  // Nothing waits for the old value.
  __device__ static void add_to(uint64_t& counter, int64_t amount) {
    atomicAdd(reinterpret_cast<unsigned long long*>(&counter), static_cast<unsigned long long>(amount));
  }
};

// The link limits it, and a few blocks fill the link. They are small, since a guess is fetched beside other kernels.
struct MoveExperts : Kernel {
  static constexpr int kThreads = 128;
  static constexpr int kInFlight = 4;
  static constexpr int kPieceChunks = kThreads * kInFlight;
  CachedLayer layer;
  const Moves* moves;  // null: it fetches the layer's guess
  int pieces[2];       // of an expert's two matrices

  [[nodiscard]] Footprint footprint() const {
    return {.writes = {layer.banks[0].slots, layer.banks[0].transit, layer.banks[1].slots, layer.banks[1].transit}};
  }

  __device__ void run(Turn turn) const {
    turn.wait();
    const int each = pieces[0] + pieces[1];
    const int total = (moves != nullptr ? moves->count : layer.guess->is_fetched ? 1 : 0) * each;
#pragma unroll 1
    for (auto index = static_cast<int>(blockIdx.x); index < total; index += static_cast<int>(gridDim.x)) {
      const Move move =
          moves != nullptr ? moves->at[index % moves->count] : Move{static_cast<int16_t>(layer.guess->home), kInGuess};
      const int piece = index / (total / each);
      if (move.to == kNone) continue;
      if (piece < pieces[0]) {
        move_piece(layer.banks[0], move, piece);
      } else {
        move_piece(layer.banks[1], move, piece - pieces[0]);
      }
    }
  }

  // A thread reads both sides of a trade before it writes either.
  __device__ __forceinline__ void move_piece(const CachedBank& bank, Move move, int piece) const {
    const bool trades = move.to >= 0 && move.to < layer.kept;
    const int first = piece * kPieceChunks + thread_index();
    const int left = static_cast<int>(bank.expert_bytes / sizeof(uint4)) - first;
    const auto own = [&](std::byte* start, int index) {
      return reinterpret_cast<uint4*>(start + index * bank.expert_bytes) + first;
    };
    uint4* home = own(bank.homes, move.home);
    const uint4* from = move.was_guessed ? own(bank.guessed, 0) : home;
    uint4* to = trades                ? own(bank.slots, move.to)
                : move.to == kInGuess ? own(bank.guessed, 0)
                                      : own(bank.transit, move.to - layer.kept);
    uint4 coming[kInFlight];
    uint4 leaving[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (i * kThreads < left) coming[i] = from[i * kThreads];
      if (i * kThreads < left && trades) leaving[i] = to[i * kThreads];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (i * kThreads < left) to[i * kThreads] = coming[i];
      if (i * kThreads < left && trades) home[i * kThreads] = leaving[i];
    }
  }
};

void move_experts(Context& context, const CachedLayer& layer, const Moves* moves, int blocks) {
  const auto pieces = [](const CachedBank& bank) {
    return static_cast<int>(ceil_div<int64_t>(bank.expert_bytes, MoveExperts::kPieceChunks * sizeof(uint4)));
  };
  launch(context, MoveExperts{{}, layer, moves, {pieces(layer.banks[0]), pieces(layer.banks[1])}},
         std::min(blocks, context.multiprocessors()));
}

struct PointAtTransit : Kernel {
  static constexpr int kThreads = kMostExperts;
  CachedLayer layer;
  int experts;

  [[nodiscard]] Footprint footprint() const { return {.writes = {layer.banks[0].offsets, layer.banks[1].offsets}}; }

  __device__ void run(Turn turn) const {
    turn.wait();
    if (thread_index() >= experts) return;
    const int place = layer.states[thread_index()].place;
    const int home = place - layer.kept;
    set_offsets(layer, thread_index(), place, home >= 0 && home < layer.transit_experts ? home : kNone);
  }
};

}  // namespace

void fetch_chosen(Context& context, const CachedLayer& layer, const Routing& routing, ExpertTraffic* traffic,
                  const CachedLayer* next, const float* next_logits) {
  constexpr int kMovingBlocks = 61;
  constexpr int kGuessingBlocks = 24;
  auto* moves = context.scratch<Moves>(1);
  const CachedLayer guessed = next != nullptr ? *next : CachedLayer{};
  context.join();
  launch(context, PlaceExperts{{}, layer, routing, moves, traffic, next_logits, guessed.states, guessed.guess}, 1);
  move_experts(context, layer, moves, kMovingBlocks);
  if (next != nullptr) context.launch_aside([&] { move_experts(context, guessed, nullptr, kGuessingBlocks); });
}

void point_at_transit(Context& context, const CachedLayer& layer, int experts) {
  launch(context, PointAtTransit{{}, layer, experts}, 1);
}

}  // namespace lockstep::cuda
