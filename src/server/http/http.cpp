#include "server/http/http.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <deque>
#include <list>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/socket_calls.h"
#include "server/http/http_connection.h"

namespace lockstep {
namespace {

std::string url_of(int socket) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof storage;
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (getsockname(socket, address, &length) != 0 || getnameinfo(address, length, host.data(), host.size(), port.data(),
                                                                port.size(), NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    fail("cannot tell which address is listened on: {}", last_system_error());
  }
  const std::string name = host.data();
  if (storage.ss_family == AF_INET6) return fmt::format("http://[{}]:{}", name == "::" ? "::1" : name, port.data());
  return fmt::format("http://{}:{}", name == "0.0.0.0" ? "127.0.0.1" : name, port.data());
}

bool is_loopback(const addrinfo& address) {
  if (address.ai_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6*>(address.ai_addr)->sin6_addr);
  }
  return ntohl(reinterpret_cast<const sockaddr_in*>(address.ai_addr)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

// A queued request holds two descriptors, and rollouts come by the thousand.
void raise_descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

struct ConnectionThread {
  std::atomic<bool> done = false;
  std::jthread thread;
};

// Connections that were turned away. Closed at once, they would be reset by the request that is still on its way, and
// most clients would then report that in place of the answer.
class Lingering {
 public:
  void add(Descriptor client) {
    constexpr size_t kMostLingering = 256;
    constexpr std::chrono::seconds kLinger(2);
    if (entries_.size() == kMostLingering) entries_.pop_front();
    entries_.push_back({std::move(client), std::chrono::steady_clock::now() + kLinger});
  }

  // Throws away what they have sent, and closes those that are done.
  void sweep() {
    const auto now = std::chrono::steady_clock::now();
    for (Entry& entry : entries_) {
      const ssize_t count = recv(entry.client.get(), discarded_.data(), discarded_.size(), 0);
      if (count == 0 || (count < 0 && errno != EAGAIN)) entry.deadline = now;
    }
    std::erase_if(entries_, [&](const Entry& entry) { return entry.deadline <= now; });
  }

  [[nodiscard]] bool empty() const { return entries_.empty(); }

 private:
  struct Entry {
    Descriptor client;
    std::chrono::steady_clock::time_point deadline;
  };
  std::deque<Entry> entries_;
  std::vector<char> discarded_ = std::vector<char>(1 << 20);
};

}  // namespace

HttpServer::HttpServer(const std::string& host, int port) {
  const addrinfo hints{.ai_flags = AI_PASSIVE | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found); status != 0) {
    fail("cannot listen on '{}': {}", host, gai_strerror(status));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> addresses(found, freeaddrinfo);
  // For a name with both, such as localhost, IPv4 is the one that every client tries.
  const addrinfo* chosen = found;
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  if (chosen == nullptr) chosen = found;

  socket_ = Descriptor(socket(chosen->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (socket_.get() >= 0) turn_on(socket_.get(), SOL_SOCKET, SO_REUSEADDR);
  if (socket_.get() < 0 || bind(socket_.get(), chosen->ai_addr, chosen->ai_addrlen) != 0) {
    fail("cannot listen on {} port {}: {}", host, port, last_system_error());
  }
  url_ = url_of(socket_.get());
  on_loopback_ = is_loopback(*chosen);
}

void HttpServer::listen() {
  raise_descriptor_limit();
  if (::listen(socket_.get(), SOMAXCONN) != 0) fail("cannot listen on {}: {}", url_, last_system_error());
}

void HttpServer::serve(HttpHandler& handler, const HttpLimits& limits, MemoryBudget& memory, const Bell& stop) {
  const ConnectionRules rules{
      .handler = handler, .limits = limits, .memory = memory, .drain = stop, .abandon = abandon_};
  Lingering lingering;
  std::atomic<int> open = 0;
  std::list<ConnectionThread> connections;
  const auto reap = [&] { connections.remove_if([](const ConnectionThread& one) { return one.done.load(); }); };
  while (true) {
    std::array<pollfd, 2> watched{{{.fd = socket_.get(), .events = POLLIN}, {.fd = stop.fd(), .events = POLLIN}}};
    poll(watched.data(), watched.size(), lingering.empty() ? 1000 : 10);
    if (watched[1].revents != 0) break;
    // Reaping walks them all, so it waits for a quiet moment, or until half have ended.
    if (watched[0].revents == 0 || std::ssize(connections) / 2 > open) reap();
    lingering.sweep();
    if (watched[0].revents == 0) continue;

    Descriptor client(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (client.get() < 0) {
      // Out of descriptors, the connection stays in the backlog until another closes.
      if (errno == EMFILE || errno == ENFILE) stop.wait(std::chrono::milliseconds(50));
      continue;
    }
    if (open >= limits.connections) {
      turn_away(client.get(), rules);
      lingering.add(std::move(client));
      continue;
    }
    turn_on(client.get(), IPPROTO_TCP, TCP_NODELAY);
    turn_on(client.get(), SOL_SOCKET, SO_KEEPALIVE);
    ConnectionThread& connection = connections.emplace_back();
    ++open;
    try {
      connection.thread = std::jthread([&rules, &open, &done = connection.done, client = std::move(client)] {
        serve_connection(client.get(), rules);
        --open;
        done = true;
      });
    } catch (const std::system_error& error) {
      --open;
      connections.pop_back();
      log_info("dropped a connection, with no thread to serve it: {}", error.what());
    }
  }
  socket_ = Descriptor();

  const auto deadline = std::chrono::steady_clock::now() + as_milliseconds(limits.drain_seconds);
  for (int looks = 0; !connections.empty() && std::chrono::steady_clock::now() < deadline; ++looks) {
    // By then the idle ones have closed.
    if (looks == 20) log_info("waiting for {} open requests; send the signal again to stop now", connections.size());
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    reap();
  }
  abandon_.ring();
}

}  // namespace lockstep
