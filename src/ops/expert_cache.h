// Experts that do not fit a GPU live in host memory, and the GPU keeps those that were chosen most of late. Products
// always run on the GPU, from the same packed bytes, so where an expert lives changes no bit.
#pragma once

#include <cstdint>

namespace lockstep {

class Matrix;

struct ExpertSplit {
  int kept = 0;              // of each layer's experts, on the device
  int away = 0;              // and on the host. 0: there is no cache
  int trunk_layers = 0;      // the first layers to be loaded, which a pass runs one after the other
  int streamed_rows = 1024;  // a pass of so many takes all of a layer's experts, and fetches them ahead

  explicit operator bool() const { return away > 0; }
};

// Since the load. A pass counts an expert once, however many rows chose it. Streamed passes count only as bytes.
struct ExpertTraffic {
  uint64_t hits = 0;
  uint64_t misses = 0;
  uint64_t fetched_bytes = 0;
  uint64_t foreseen = 0;  // of the misses: fetched on a guess, while the layer before ran

  void operator+=(const ExpertTraffic& more) {
    *this = {hits + more.hits, misses + more.misses, fetched_bytes + more.fetched_bytes, foreseen + more.foreseen};
  }
  [[nodiscard]] ExpertTraffic since(const ExpertTraffic& before) const {
    return {hits - before.hits, misses - before.misses, fetched_bytes - before.fetched_bytes,
            foreseen - before.foreseen};
  }
};

// Holds the banks that are loaded with it in their MatrixLayout: for each layer the gated one, then the other.
class ExpertCache {
 public:
  ExpertCache() = default;
  ExpertCache(const ExpertCache&) = delete;
  ExpertCache& operator=(const ExpertCache&) = delete;
  virtual ~ExpertCache() = default;

  // Of the layer that was loaded last. Applied one layer early, it guesses what to fetch. It must outlive every op.
  virtual void set_router(const Matrix& router) = 0;

  // Both wait for what is queued.
  [[nodiscard]] virtual ExpertTraffic traffic() = 0;
  // Bytes a second that reach the device from the experts' host memory.
  [[nodiscard]] virtual double measure_link() = 0;
};

}  // namespace lockstep
