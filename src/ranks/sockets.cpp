#include "ranks/sockets.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <memory>
#include <thread>

#include "base/error.h"
#include "base/socket_calls.h"

namespace lockstep {
namespace {

using RankAddresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

RankAddresses find_master(const std::string& host, int port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found); status != 0)
    fail("--master {}: {}", host, gai_strerror(status));
  return {found, freeaddrinfo};
}

Descriptor without_delay(Descriptor socket) {
  turn_on(socket.get(), IPPROTO_TCP, TCP_NODELAY);
  turn_on(socket.get(), SOL_SOCKET, SO_KEEPALIVE);
  return socket;
}

}  // namespace

std::array<RankSockets, 2> make_local_sockets() {
  std::array<RankSockets, 2> ends;
  for (Descriptor RankSockets::*which : {&RankSockets::calls, &RankSockets::pulse}) {
    std::array<int, 2> pair{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair.data()) != 0)
      fail("cannot connect the ranks: {}", last_system_error());
    ends[0].*which = Descriptor(pair[0]);
    ends[1].*which = Descriptor(pair[1]);
  }
  return ends;
}

Descriptor listen_for_ranks(const std::string& host, int port) {
  const RankAddresses address = find_master(host, port);
  Descriptor listener(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  turn_on(listener.get(), SOL_SOCKET, SO_REUSEADDR);
  if (bind(listener.get(), address->ai_addr, address->ai_addrlen) != 0 || listen(listener.get(), SOMAXCONN) != 0)
    fail("cannot listen for the other ranks on {} port {}: {}", host, port, last_system_error());
  return listener;
}

Descriptor connect_to_leader(const std::string& host, int port) {
  const RankAddresses addresses = find_master(host, port);
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(200))) {
    for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
      Descriptor own(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
      if (connect(own.get(), address->ai_addr, address->ai_addrlen) == 0) return without_delay(std::move(own));
    }
  }
}

Descriptor accept_rank(const Descriptor& listener) {
  Descriptor accepted(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (accepted.get() < 0 && errno != ECONNABORTED && errno != EINTR)
    fail("cannot take a rank in: {}", last_system_error());
  return without_delay(std::move(accepted));
}

bool send_whole(const Descriptor& socket, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return false;
    bytes = bytes.subspan(std::max<ssize_t>(count, 0));
  }
  return true;
}

bool receive_whole(const Descriptor& socket, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = recv(socket.get(), bytes.data(), bytes.size(), 0);
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
    bytes = bytes.subspan(std::max<ssize_t>(count, 0));
  }
  return true;
}

void limit_receiving(const Descriptor& socket, std::chrono::seconds limit) {
  const timeval time{.tv_sec = limit.count()};
  setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &time, sizeof time);
}

}  // namespace lockstep
