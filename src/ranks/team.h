#pragma once

#include <memory>

#include "ops/backend.h"
#include "ranks/links.h"

namespace lockstep {

// One rank's backend, joined to those of the others. All ranks make theirs at the same time.
class Team {
 public:
  // `own` has its rank and the number of ranks set.
  Team(Backend own, std::vector<RankSockets> sockets);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  [[nodiscard]] const Backend& backend() const { return backend_; }
  [[nodiscard]] bool is_on_gpus() const { return is_on_gpus_; }
  Links& links() { return links_; }

  // Device::wait, which throws if any rank is lost.
  void wait();
  // Those of a Device. Only rank 0 has a `host`.
  void upload_shares(std::byte* device, const std::byte* host, size_t size_bytes);
  void download_shares(std::byte* host, const std::byte* device, size_t size_bytes);

 private:
  Backend backend_;
  bool is_on_gpus_;
  Links links_;
  Buffer own_piece_;
  Buffer all_pieces_;
  std::unique_ptr<Exchange> exchange_;
};

}  // namespace lockstep
