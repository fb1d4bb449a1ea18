#include "links/tree.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <system_error>

namespace commcheck::links {
namespace {

constexpr char kDamaged[] = "bytes changed on a link between hosts";

void set_option(int socket, int level, int name, int value) {
  setsockopt(socket, level, name, &value, sizeof value);
}

// Empty if the other end has merely closed the link.
std::string describe(int error) {
  if (error == 0 || error == ECONNRESET || error == EPIPE) return "";
  return "a link between hosts failed: " + std::generic_category().message(error);
}

std::string failure_of(int socket) {
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(socket, SOL_SOCKET, SO_ERROR, &error, &size);
  return describe(error);
}

}  // namespace

Tree::Tree(int parent, const std::vector<int>& children, double patience)
    : has_parent_(parent >= 0) {
  for (const int child : children) links_.push_back({child});
  if (has_parent_) links_.push_back({parent});
  for (const Link& link : links_) {
    set_option(link.socket, IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(patience * 1000));
    set_option(link.socket, IPPROTO_TCP, TCP_KEEPIDLE, 1);
    set_option(link.socket, IPPROTO_TCP, TCP_KEEPINTVL, 1);
    polled_.push_back({link.socket, 0, 0});
  }
}

Tree::~Tree() {
  for (const Link& link : links_) ::close(link.socket);
}

void Tree::post(uint64_t number, Summary own) {
  const std::lock_guard lock(mutex_);
  number_ = number;
  summary_ = std::move(own);
  passed_on_ = false;
  in_round_ = !closed_;
  for (Link& link : links_) link.heard = false;
  advance();
}

bool Tree::wait(double seconds) {
  const auto deadline = host::after(seconds);
  std::unique_lock lock(mutex_);
  while (in_round_) {
    for (size_t i = 0; i < links_.size(); ++i) {
      const Link& link = links_[i];
      polled_[i].events = POLLRDHUP | (link.heard ? 0 : POLLIN) | (link.out.empty() ? 0 : POLLOUT);
    }
    lock.unlock();
    const bool woken = wait_for(polled_, deadline);
    lock.lock();
    if (!woken) {
      probe(true);
      return !in_round_;
    }
    for (size_t i = 0; i < links_.size() && in_round_; ++i) {
      Link& link = links_[i];
      const short events = polled_[i].revents;
      // A parent may leave once it has sent the verdict. A child that leaves has given up.
      if ((events & POLLIN) && is_parent(link)) {
        receive(link);
      } else if (events & (POLLRDHUP | POLLHUP | POLLERR | POLLNVAL)) {
        shut(failure_of(link.socket));
      } else if (events & POLLIN) {
        receive(link);
      }
      if (events & POLLOUT) send(link, {});
    }
    advance();
  }
  return true;
}

void Tree::receive(Link& link) {
  char buffer[16 << 10];
  const ssize_t got = recv(link.socket, buffer, sizeof buffer, MSG_DONTWAIT);
  if (got < 0 && would_block()) return;
  if (got <= 0) return shut(describe(got ? errno : 0));
  link.in.append(buffer, got);
  if (link.in.size() < kHeaderBytes) return;
  const auto size = frame_size(link.in, number_);
  if (size && link.in.size() < *size) return;
  // No neighbour sends a second frame before it has had one from this node.
  const auto summary = decode(link.in, number_);
  if (!summary) return shut(kDamaged);
  link.heard = true;
  if (is_parent(link)) {
    decide(std::move(link.in));
  } else {
    summary_.merge(*summary);
  }
  link.in.clear();
}

void Tree::send(Link& link, std::string_view frame) {
  link.out.append(frame);
  const ssize_t sent = ::send(link.socket, link.out.data(), link.out.size(), kSendFlags);
  if (sent >= 0) {
    link.out.erase(0, sent);
  } else if (!would_block()) {
    link.out.clear();  // the next wait closes the links, after the other children have been served
  }
}

void Tree::decide(std::string frame) {
  verdict_ = {number_, std::move(frame)};
  for (Link& link : links_) {
    if (!is_parent(link)) send(link, verdict_.second);
  }
}

void Tree::advance() {
  if (!in_round_) return;
  const auto heard = [](const Link& link) { return link.heard; };
  if (!passed_on_ && std::all_of(links_.begin(), links_.end() - has_parent_, heard)) {
    passed_on_ = true;
    if (has_parent_) {
      send(links_.back(), encode(summary_, number_));
    } else {
      summary_.conclude();
      decide(encode(summary_, number_));
    }
  }
  const auto flushed = [](const Link& link) { return link.out.empty(); };
  if (verdict_.first == number_ && std::all_of(links_.begin(), links_.end(), flushed)) {
    in_round_ = false;
    probe(false);
    round_over_.notify_all();
  }
}

// Only while a round waits, so that an outage between two calls costs nothing.
void Tree::probe(bool on) {
  if (std::exchange(probing_, on) == on) return;
  for (const Link& link : links_) set_option(link.socket, SOL_SOCKET, SO_KEEPALIVE, on);
}

std::pair<uint64_t, std::string> Tree::verdict() const {
  const std::lock_guard lock(mutex_);
  return verdict_;
}

void Tree::shut(const std::string& failure) {
  if (std::exchange(closed_, true)) return;
  failure_ = failure;
  in_round_ = false;
  // Unlike close, this wakes the other threads, and works although a forked child has the sockets.
  for (const Link& link : links_) shutdown(link.socket, SHUT_RDWR);
  round_over_.notify_all();
}

void Tree::close() {
  const std::lock_guard lock(mutex_);
  shut("");
}

bool Tree::closed() const {
  const std::lock_guard lock(mutex_);
  return closed_;
}

std::string Tree::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Tree::wait_closed() {
  if (closed()) return;  // it may have no links at all
  std::vector<pollfd> sockets;
  for (const Link& link : links_) sockets.push_back({link.socket, POLLRDHUP, 0});
  while (poll(sockets.data(), sockets.size(), -1) < 0 && errno == EINTR) {
  }
  std::unique_lock lock(mutex_);
  round_over_.wait(lock, [this] { return !in_round_; });
  for (const pollfd& each : sockets) {
    if (each.revents) shut(failure_of(each.fd));
  }
  shut("");
}

}  // namespace commcheck::links
