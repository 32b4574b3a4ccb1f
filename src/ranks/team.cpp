#include "ranks/team.h"

#include <cstring>

#include "backends/cuda/cuda.h"
#include "base/error.h"

namespace lockstep {
namespace {

constexpr size_t kSharePieceBytes = size_t{4} << 20;

// For the CPU, whose ops run as they are called. All goes through rank 0.
class SocketExchange final : public Exchange {
 public:
  SocketExchange(Links& links, const RankPlace& place) : links_(links), place_(place) {}

  void gather(const void* own, void* all, size_t size_bytes) override {
    const std::span mine(static_cast<const std::byte*>(own), size_bytes);
    const std::span shares(static_cast<std::byte*>(all), size_bytes * place_.ranks);
    if (place_.rank != 0) {
      links_.send(mine);
      return links_.receive(0, shares);
    }
    std::memmove(all, own, size_bytes);
    for (int link = 0; link < links_.count(); ++link)
      links_.receive(link, shares.subspan((link + 1) * size_bytes, size_bytes));
    links_.send(shares);
    links_.flush();
  }

 private:
  Links& links_;
  RankPlace place_;
};

std::unique_ptr<Exchange> join_gpus(const Backend& backend, Links& links) {
  const std::string ticket = backend.place.rank == 0 ? make_nccl_ticket() : links.receive_list<std::string>();
  if (backend.place.rank == 0) links.send_list(ticket);
  links.flush();
  return make_nccl_exchange(backend, ticket);
}

}  // namespace

Team::Team(Backend own, std::vector<RankSockets> sockets)
    : backend_(std::move(own)),
      is_on_gpus_(!backend_.device.info().is_host),
      links_(backend_.place.rank, std::move(sockets)) {
  links_.is_patient = true;  // NCCL may have to compile its kernels
  try {
    own_piece_ = backend_.device.allocate(kSharePieceBytes);
    all_pieces_ = backend_.device.allocate(kSharePieceBytes * backend_.place.ranks);
    if (!is_on_gpus_) {
      exchange_ = std::make_unique<SocketExchange>(links_, backend_.place);
    } else {
      const Links::DeviceWait waiting(links_);
      exchange_ = join_gpus(backend_, links_);
      links_.guard(exchange_.get());
      // NCCL makes its connections and buffers when it first needs them, which must not be while a pass is recorded.
      for (size_t size_bytes = kSharePieceBytes; size_bytes >= 16; size_bytes /= 8)
        exchange_->gather(own_piece_.data(), all_pieces_.data(), size_bytes);
      wait();
    }
  } catch (const std::exception& error) {
    links_.lose(fmt::format("rank {} has failed: {}", backend_.place.rank, error.what()));
    links_.guard(nullptr);
    links_.expect_working();
  }
  links_.is_patient = false;
  backend_.place.exchange = exchange_.get();
}

Team::~Team() { links_.guard(nullptr); }

void Team::wait() {
  backend_.device.wait();
  links_.expect_working();
  exchange_->expect_working();
}

void Team::upload_shares(std::byte* device, const std::byte* host, size_t size_bytes) {
  const RankPlace& place = backend_.place;
  if (place.rank == 0) backend_.device.upload(device, host, size_bytes);
  for (int rank = 1; rank < place.ranks; ++rank) {
    for (size_t at = 0; at < size_bytes; at += kSharePieceBytes) {
      const size_t piece = std::min(kSharePieceBytes, size_bytes - at);
      if (place.rank == 0) backend_.device.upload(own_piece_.data(), host + rank * size_bytes + at, piece);
      exchange_->gather(own_piece_.data(), all_pieces_.data(), piece);
      if (place.rank == rank) backend_.device.copy(device + at, all_pieces_.data(), piece);
    }
  }
}

void Team::download_shares(std::byte* host, const std::byte* device, size_t size_bytes) {
  for (size_t at = 0; at < size_bytes; at += kSharePieceBytes) {
    const size_t piece = std::min(kSharePieceBytes, size_bytes - at);
    exchange_->gather(device + at, all_pieces_.data(), piece);
    for (int rank = 0; host != nullptr && rank < backend_.place.ranks; ++rank)
      backend_.device.download(host + rank * size_bytes + at, all_pieces_.data() + rank * piece, piece);
  }
}

}  // namespace lockstep
