#include "backends/cuda/experts/expert_cache.h"

#include <algorithm>
#include <chrono>

#include "backends/cuda/matmul/product.h"
#include "base/error.h"

namespace lockstep::cuda {
namespace {

void queue_expert_copy(void* to, const void* from, size_t size_bytes, cudaMemcpyKind kind, cudaStream_t queue) {
  if (size_bytes > 0) check(cudaMemcpyAsync(to, from, size_bytes, kind, queue), "copying experts");
}

}  // namespace

GpuExpertCache::GpuExpertCache(Context& context, const ExpertSplit& split)
    : context_(context), split_(split), traffic_(allocate_device(sizeof(ExpertTraffic))) {
  check(cudaMemsetAsync(traffic_.data(), 0, traffic_.size_bytes(), context.queue()), "clearing counters");
}

ExpertTraffic GpuExpertCache::traffic() {
  ExpertTraffic counted;
  queue_expert_copy(&counted, traffic_.data(), sizeof counted, cudaMemcpyDeviceToHost, context_.ordered_queue());
  check(cudaStreamSynchronize(context_.queue()), "running queued work");
  counted.fetched_bytes += streamed_bytes_;
  return counted;
}

double GpuExpertCache::measure_link() {
  constexpr int kTries = 4;
  double best = 0;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    const uint64_t before = streamed_bytes_;
    const auto start = std::chrono::steady_clock::now();
    start_copy(0, 0);
    await_copy(0);
    check(cudaStreamSynchronize(context_.queue()), "copying experts");
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, static_cast<double>(std::exchange(streamed_bytes_, before) - before) / taken.count());
  }
  return best;
}

void GpuExpertCache::add(PackedMatrix& matrix) {
  Packed& packed = matrix.bands.front().packed;
  const int experts = packed.banks;
  if (experts != split_.kept + split_.away) fail("expected {} experts, found {}", split_.kept + split_.away, experts);
  const auto own = [&](Buffer buffer) { return memory_.emplace_back(std::move(buffer)).data(); };
  const int index = banks_++ % 2;
  if (index == 0) {
    std::vector<ExpertState> states(experts);
    for (int expert = 0; expert < experts; ++expert) states[expert] = {0, expert};
    const size_t size_bytes = states.size() * sizeof(ExpertState);
    layers_.push_back({.states = reinterpret_cast<ExpertState*>(own(allocate_device(size_bytes))),
                       .guess = reinterpret_cast<ExpertGuess*>(own(allocate_device(sizeof(ExpertGuess)))),
                       .kept = split_.kept,
                       .transit_experts = split_.away});
    queue_expert_copy(layers_.back().states, states.data(), size_bytes, cudaMemcpyHostToDevice, context_.queue());
    const ExpertGuess none{kNone, false, 1};
    queue_expert_copy(layers_.back().guess, &none, sizeof none, cudaMemcpyHostToDevice, context_.queue());
  }
  const size_t each = packed.bank_bytes();
  Buffer& transit = transits_.at(index).memory;
  if (!transit) transit = allocate_device(each * split_.away);
  Buffer& guessed = transits_.at(index).guessed;
  if (!guessed) guessed = allocate_device(2 * each);
  const size_t guess_bytes = guessed.size_bytes() / 2;
  CachedLayer& layer = layers_.back();
  layer.transit_experts = std::min(layer.transit_experts, static_cast<int>(transit.size_bytes() / each));
  layer.banks[index] = {own(allocate_device(each * split_.kept)),
                        own(allocate_pinned(each * split_.away)),
                        transit.data(),
                        each <= guess_bytes ? guessed.data() + layers_.size() % 2 * guess_bytes : nullptr,
                        reinterpret_cast<int64_t*>(own(allocate_device(experts * sizeof(int64_t)))),
                        static_cast<int64_t>(each)};
  packed.data = layer.banks[index].slots;
  packed.bank_offsets = layer.banks[index].offsets;
  matrix.cache = shared_from_this();
  matrix.cached_layer = static_cast<int>(layers_.size()) - 1;
}

std::function<void(const std::byte*, int, int)> GpuExpertCache::filler() const {
  const CachedBank bank = layers_.back().banks[(banks_ - 1) % 2];
  return [bank, kept = split_.kept, queue = context_.queue()](const std::byte* packed, int first, int count) {
    const int64_t each = bank.expert_bytes;
    const int staying = std::clamp(kept - first, 0, count);
    queue_expert_copy(bank.slots + std::min(first, kept) * each, packed, staying * each, cudaMemcpyDeviceToDevice,
                      queue);
    queue_expert_copy(bank.homes + std::max(first - kept, 0) * each, packed + staying * each, (count - staying) * each,
                      cudaMemcpyDeviceToHost, queue);
  };
}

// With more rows, one expert is too small a part of what a layer misses.
bool GpuExpertCache::guesses_after(int layer, int rows) const {
  constexpr int kMostRows = 8;
  if (rows > kMostRows || layer + 1 >= split_.trunk_layers) return false;
  return std::ranges::all_of(layers_.at(layer + 1).banks,
                             [](const CachedBank& bank) { return bank.guessed != nullptr; });
}

void GpuExpertCache::fetch(int layer, const Routing& routing, RowsView in, int logit_stride) {
  const bool streams = in.count >= split_.streamed_rows && !context_.sizing();
  streamed_layer_ = streams ? layer : kNone;
  ended_products_ = 0;
  for (int bank = 0; bank < 2 && !context_.sizing(); ++bank) {
    if (streams && transits_.at(bank).layer != layer) start_copy(layer, bank);
    if (!streams) await_copy(bank);  // one that was started for a pass that never came
  }
  if (!streams) {
    const bool guesses = guesses_after(layer, in.count);
    float* logits = guesses ? context_.scratch<float>(static_cast<size_t>(in.count) * logit_stride) : nullptr;
    if (guesses)
      multiply(context_, band_products(*routers_.at(layer + 1), in, {Output::Kind::kFloat, logits, logit_stride}));
    return fetch_chosen(context_, layers_[layer], routing, traffic_.data<ExpertTraffic>(),
                        guesses ? &layers_[layer + 1] : nullptr, logits);
  }
  point_at_transit(context_, layers_[layer], split_.kept + split_.away);
  await_copy(0);
}

// Nothing is fetched past the trunk's end, since a recorded pass may come next, and that would not wait for it.
void GpuExpertCache::end_product() {
  if (streamed_layer_ == kNone) return;
  const int bank = ended_products_++;
  if (streamed_layer_ + 1 < split_.trunk_layers) start_copy(streamed_layer_ + 1, bank);
  if (bank == 0) await_copy(1);
}

void GpuExpertCache::start_copy(int layer, int bank) {
  const CachedBank& from = layers_.at(layer).banks[bank];
  const size_t size_bytes = from.expert_bytes * layers_[layer].transit_experts;
  check(cudaEventRecord(transit_read_.get(), context_.queue_between_kernels()), "copying experts");
  check(cudaStreamWaitEvent(copies_.get(), transit_read_.get(), 0), "copying experts");
  queue_expert_copy(from.transit, from.homes, size_bytes, cudaMemcpyHostToDevice, copies_.get());
  check(cudaEventRecord(transits_.at(bank).arrived.get(), copies_.get()), "copying experts");
  transits_.at(bank).layer = layer;
  streamed_bytes_ += size_bytes;
}

void GpuExpertCache::await_copy(int bank) {
  if (std::exchange(transits_.at(bank).layer, kNone) == kNone) return;
  check(cudaStreamWaitEvent(context_.queue_between_kernels(), transits_.at(bank).arrived.get(), 0), "copying experts");
}

}  // namespace lockstep::cuda
