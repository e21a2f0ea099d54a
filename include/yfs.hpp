// yfs locks for C++11 and later, over yfs.h, whose rules for threads, blocking and forks apply.
// Failures are thrown as yfs::error. A grant or a mutex must not outlive its client.
#ifndef YFS_HPP
#define YFS_HPP

#include <atomic>
#include <chrono>
#include <cmath>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "yfs.h"

namespace yfs {

class error : public std::runtime_error {
public:
    error(int status, const char *detail) : std::runtime_error(detail), status_(status) {}

    // One of the YFS_ statuses.
    int status() const noexcept { return status_; }

private:
    int status_;
};

// Turns a status of the C API into an exception.
inline void check(int status) {
    if (status != YFS_OK) throw error(status, yfs_last_error());
}

// A lock's name: any bytes, or a lock id.
struct name {
    name(std::string text) : bytes(std::move(text)) {}
    name(const char *text) : bytes(text) {}
    template <class Id, class = typename std::enable_if<std::is_integral<Id>::value || std::is_enum<Id>::value>::type>
    name(Id id) : bytes(std::to_string(static_cast<uint64_t>(id))) {}

    std::string bytes;
};

// A lock to take. Make one with exclusive() or shared().
struct claim {
    name lock;
    int mode;
};

inline claim exclusive(name lock) { return claim{std::move(lock), YFS_EXCLUSIVE}; }
inline claim shared(name lock) { return claim{std::move(lock), YFS_SHARED}; }

// Any std::chrono duration, rounded up to milliseconds. From 49 days up it has no limit.
struct timeout {
    template <class Rep, class Period> timeout(std::chrono::duration<Rep, Period> span) {
        double wanted = std::ceil(std::chrono::duration<double, std::milli>(span).count());
        ms = wanted >= YFS_FOREVER ? YFS_FOREVER : wanted > 0 ? static_cast<uint32_t>(wanted) : 0;
    }

    static timeout forever() { return std::chrono::hours::max(); }

    uint32_t ms;
};

// Locks to take on terms, as in request().slots("gpu", 4).at_least(std::chrono::seconds(30)).
class request {
public:
    request &lock(claim wanted) { return add(std::move(wanted), 0, 0); }
    // `take` of the lock's `count` slots.
    request &slots(name lock, uint32_t count, uint32_t take = 1) {
        if (count == 0) throw error(YFS_INVALID, "a lock cannot have 0 slots");
        return add(exclusive(std::move(lock)), count, take);
    }
    // What lock_client::find_leader gives.
    request &value(std::string bytes) {
        value_ = std::move(bytes);
        return *this;
    }
    // The locks stay taken this long from the grant, even after a release.
    request &at_least(timeout span) {
        at_least_ms_ = span.ms;
        return *this;
    }
    // The server breaks the locks this long after the grant.
    request &at_most(timeout span) {
        if (span.ms == 0) throw error(YFS_INVALID, "at_most must be above zero");
        at_most_ms_ = span.ms;
        return *this;
    }

    const std::vector<claim> &claims() const noexcept { return claims_; }

private:
    friend class lock_client;

    request &add(claim wanted, uint32_t count, uint32_t take) {
        claims_.push_back(std::move(wanted));
        counts_.push_back(count);
        takes_.push_back(take);
        return *this;
    }

    yfs_request view(const std::vector<yfs_lock> &locks) const {
        return yfs_request{sizeof(yfs_request), locks.data(),  locks.size(), counts_.data(), takes_.data(),
                           value_.data(),       value_.size(), at_least_ms_, at_most_ms_};
    }

    std::vector<claim> claims_;
    std::vector<uint32_t> counts_, takes_;
    std::string value_;
    uint64_t at_least_ms_ = 0, at_most_ms_ = 0;
};

// A lock's oldest holder. It is false if there is none.
struct leader {
    explicit operator bool() const noexcept { return token != 0; }

    uint64_t token = 0;
    std::string value;
};

namespace detail {

// False for the one status that the caller expects.
inline bool check_unless(int expected, int status) {
    if (status != expected) check(status);
    return status == YFS_OK;
}

inline yfs_lock view(const name &lock, int mode) { return yfs_lock{lock.bytes.data(), lock.bytes.size(), mode}; }

inline std::vector<yfs_lock> view(const std::vector<claim> &claims) {
    std::vector<yfs_lock> locks;
    for (const claim &one : claims) locks.push_back(view(one.lock, one.mode));
    return locks;
}

// An exception that reached the library's frames would abort the process.
template <class Callback> void invoke(void *callback, const char *lock, size_t length, uint64_t token) {
    try {
        (*static_cast<Callback *>(callback))(std::string(lock, length), token);
    } catch (...) {
    }
}

template <class Callback> void destroy(void *callback) { delete static_cast<Callback *>(callback); }

template <class Read> leader read_leader(Read read) {
    leader found;
    char value[YFS_MAX_VALUE];
    size_t length;
    if (check_unless(YFS_NOENT, read(&found.token, value, &length))) found.value.assign(value, length);
    return found;
}

} // namespace detail

// What a program has seen of one lock's leader. It never goes back to an older one.
class watch {
public:
    explicit watch(const name &lock) : handle_(nullptr, yfs_watch_free) {
        yfs_watch *made;
        check(yfs_watch_new(lock.bytes.data(), lock.bytes.size(), &made));
        handle_.reset(made);
    }

    // What the last wait brought. From here on that counts as seen.
    yfs::leader leader() {
        return detail::read_leader([this](uint64_t *token, char *value, size_t *length) {
            return yfs_watch_leader(get(), token, value, YFS_MAX_VALUE, length);
        });
    }

    yfs_watch *get() const noexcept { return handle_.get(); }

private:
    std::unique_ptr<yfs_watch, void (*)(yfs_watch *)> handle_;
};

// Locks that are held. Destroying it releases them; call release() to hear of a loss.
class grant {
public:
    grant(grant &&other) noexcept { swap(other); }
    grant &operator=(grant other) noexcept {
        swap(other);
        return *this;
    }
    ~grant() {
        if (!client_) return;
        // Nobody can ask for the token any more, so one that was never read may serve the next acquire.
        const auto release = token_is_read_.load(std::memory_order_relaxed) ? lock_client_release_all : lock_client_release_unread;
        for (const claim &held : claims_) {
            // One at a time, since a destructor must not allocate.
            yfs_lock lock = detail::view(held.lock, held.mode);
            release(client_, &lock, 1, token_);
        }
    }

    // The fencing token. It stays the same after a release or a loss.
    uint64_t token() const noexcept {
        token_is_read_.store(true, std::memory_order_relaxed);
        return token_;
    }

    // Throws unless all of its locks are still held. It sends no message.
    void check() const {
        require_unreleased();
        for (const claim &held : claims_) {
            check_held(lock_client_check(client_, held.lock.bytes.data(), held.lock.bytes.size(), token_, nullptr));
        }
    }

    // Its slots of one of its locks, by that lock's place in the request.
    std::vector<uint32_t> slots(size_t index = 0) const {
        require_unreleased();
        const std::string &lock = claims_.at(index).lock.bytes;
        uint32_t held[YFS_MAX_SLOTS];
        size_t count;
        check_held(lock_client_slots(client_, lock.data(), lock.size(), token_, held, YFS_MAX_SLOTS, &count));
        return std::vector<uint32_t>(held, held + count);
    }

    void set_value(const std::string &value) {
        require_unreleased();
        for (const claim &held : claims_) {
            const std::string &lock = held.lock.bytes;
            check_held(lock_client_set_value(client_, lock.data(), lock.size(), token_, value.data(), value.size()));
        }
    }

    // Whether anyone waits for any of its locks. It asks the server.
    bool has_waiters() const {
        require_unreleased();
        for (const claim &held : claims_) {
            uint64_t count;
            yfs::check(lock_client_waiter_count(client_, held.lock.bytes.data(), held.lock.bytes.size(), &count));
            if (count > 0) return true;
        }
        return false;
    }

    // For a grant of one lock.
    void downgrade() {
        const std::string &lock = only_lock();
        check_held(lock_client_downgrade(client_, lock.data(), lock.size(), token_));
    }

    // Likewise; token() is then a new one. Throws YFS_CONFLICT or YFS_RETRY with the lock still shared.
    void upgrade(timeout limit = timeout::forever()) {
        const std::string &lock = only_lock();
        check_held(lock_client_upgrade(client_, lock.data(), lock.size(), token_, limit.ms, &token_));
    }

    // Throws YFS_LOST if a lock was lost while it was held.
    void release() {
        require_unreleased();
        std::vector<yfs_lock> locks = detail::view(claims_);
        yfs_lock_client *client = client_;
        client_ = nullptr;
        check_held(lock_client_release_all(client, locks.data(), locks.size(), token_));
    }

private:
    friend class lock_client;

    grant(yfs_lock_client *client, std::vector<claim> claims, uint64_t token, bool token_is_read) noexcept
        : client_(client), claims_(std::move(claims)), token_(token), token_is_read_(token_is_read) {}

    void swap(grant &other) noexcept {
        std::swap(client_, other.client_);
        std::swap(claims_, other.claims_);
        std::swap(token_, other.token_);
        const bool was_read = token_is_read_.load(std::memory_order_relaxed);
        token_is_read_.store(other.token_is_read_.load(std::memory_order_relaxed), std::memory_order_relaxed);
        other.token_is_read_.store(was_read, std::memory_order_relaxed);
    }

    // A grant did hold its locks, so it can only have lost them.
    static void check_held(int status) { yfs::check(status == YFS_IOERR ? YFS_LOST : status); }

    void require_unreleased() const {
        if (!client_) throw error(YFS_IOERR, "this grant has been released");
    }

    const std::string &only_lock() const {
        require_unreleased();
        if (claims_.size() != 1) throw error(YFS_INVALID, "a grant of several locks is converted one name at a time");
        return claims_[0].lock.bytes;
    }

    yfs_lock_client *client_ = nullptr;
    std::vector<claim> claims_;
    uint64_t token_ = 0;
    mutable std::atomic<bool> token_is_read_{false};
};

// Destroying it releases its locks and wakes the threads that wait in it.
class lock_client {
public:
    // Runs on the threads that yfs.h states. What it throws is dropped.
    using callback = std::function<void(const std::string &lock, uint64_t token)>;

    explicit lock_client(const std::string &address) : handle_(nullptr, lock_client_free) {
        yfs_lock_client *made;
        check(lock_client_new(address.c_str(), &made));
        handle_.reset(made);
    }

    // Takes all of the locks or none. Throws YFS_RETRY if the time runs out.
    grant acquire(std::vector<claim> claims, timeout limit = timeout::forever()) {
        yfs_lock_client *client = get();
        uint64_t token;
        if (claims.size() == 1) {
            // An allocation would take longer than the rest of an acquire on one host.
            const yfs_lock only = detail::view(claims[0].lock, claims[0].mode);
            check(lock_client_acquire_all(client, &only, 1, limit.ms, &token));
        } else {
            check(lock_client_acquire_all(client, detail::view(claims).data(), claims.size(), limit.ms, &token));
        }
        return grant(client, std::move(claims), token, false);
    }

    // Does not block. Poll fd(), take the request's end from next(), and adopt() what was granted.
    uint64_t start(const std::vector<claim> &claims, timeout limit = timeout::forever()) {
        std::vector<yfs_lock> locks = detail::view(claims);
        uint64_t request;
        check(lock_client_start(get(), locks.data(), locks.size(), limit.ms, &request));
        return request;
    }

    // acquire() and start(), on terms. They throw YFS_CONFLICT if a lock has another number of slots.
    grant acquire_on(const request &wanted, timeout limit = timeout::forever()) {
        std::vector<claim> claims = wanted.claims();
        std::vector<yfs_lock> locks = detail::view(claims);
        yfs_request terms = wanted.view(locks);
        yfs_lock_client *client = get();
        uint64_t token;
        check(lock_client_request(client, &terms, limit.ms, &token));
        return grant(client, std::move(claims), token, false);
    }
    uint64_t start_on(const request &wanted, timeout limit = timeout::forever()) {
        std::vector<yfs_lock> locks = detail::view(wanted.claims());
        yfs_request terms = wanted.view(locks);
        uint64_t started;
        check(lock_client_start_request(get(), &terms, limit.ms, &started));
        return started;
    }

    leader find_leader(const name &lock) {
        return detail::read_leader([&](uint64_t *token, char *value, size_t *length) {
            return lock_client_leader(get(), lock.bytes.data(), lock.bytes.size(), token, value, YFS_MAX_VALUE, length);
        });
    }

    // Waits for a leader or value that the watch has not seen. Throws YFS_RETRY if the time runs out.
    leader next_leader(watch &seen, timeout limit = timeout::forever()) {
        check(lock_client_watch(get(), seen.get(), limit.ms));
        return seen.leader();
    }

    // Does not block. Once next() has the request's end, call seen.leader().
    uint64_t start_watch(watch &seen, timeout limit = timeout::forever()) {
        uint64_t started;
        check(lock_client_start_watch(get(), seen.get(), limit.ms, &started));
        return started;
    }

    int fd() {
        int descriptor;
        check(lock_client_fd(get(), &descriptor));
        return descriptor;
    }

    // False if no request has ended.
    bool next(yfs_finished &finished) { return detail::check_unless(YFS_NOENT, lock_client_next(get(), &finished)); }

    grant adopt(std::vector<claim> claims, uint64_t token) noexcept {
        return grant(get(), std::move(claims), token, true);
    }

    // These return false if nothing was waiting.
    bool cancel_request(uint64_t request) {
        return detail::check_unless(YFS_NOENT, lock_client_cancel_request(get(), request));
    }
    bool cancel(const name &lock) {
        return detail::check_unless(YFS_NOENT, lock_client_cancel(get(), lock.bytes.data(), lock.bytes.size()));
    }

    // Why a grant was lost, given what the loss callback got; empty if that is not known.
    std::string loss_reason(const std::string &name, uint64_t token) {
        char text[1024];
        const int status = lock_client_loss_reason(get(), name.data(), name.size(), token, nullptr, text, sizeof text);
        if (status == YFS_NOENT) return std::string();
        check(status);
        return text;
    }

    void on_loss(callback run) {
        check(lock_client_on_loss(get(), detail::invoke<callback>, new callback(std::move(run)), detail::destroy<callback>));
    }

    void on_return(callback run) {
        check(lock_client_on_return(get(), detail::invoke<callback>, new callback(std::move(run)), detail::destroy<callback>));
    }

    // The number of grants that the server has made. Only a classic server may look at `lid`.
    uint64_t stat(uint64_t lid = 0) {
        uint64_t grants;
        check(lock_client_stat(get(), lid, &grants));
        return grants;
    }

    yfs_lock_client *get() const noexcept { return handle_.get(); }

private:
    std::unique_ptr<yfs_lock_client, void (*)(yfs_lock_client *)> handle_;
};

// One lock, for std::lock_guard, std::unique_lock and std::shared_lock. Threads may share it.
// Unlocking cannot throw, so a loss shows only in token() and in the client's on_loss.
class mutex {
public:
    mutex(lock_client &client, name lock) : client_(client.get()), name_(std::move(lock)) {}

    void lock() { check(acquire(YFS_EXCLUSIVE, YFS_FOREVER)); }
    bool try_lock() { return try_lock_for(std::chrono::seconds(0)); }
    bool try_lock_for(timeout limit) { return detail::check_unless(YFS_RETRY, acquire(YFS_EXCLUSIVE, limit.ms)); }
    template <class Clock, class Span> bool try_lock_until(std::chrono::time_point<Clock, Span> deadline) {
        return try_lock_for(deadline - Clock::now());
    }
    void unlock() noexcept {
        yfs_lock held = detail::view(name_, YFS_EXCLUSIVE);
        lock_client_release_all(client_, &held, 1, 0);
    }

    void lock_shared() { check(acquire(YFS_SHARED, YFS_FOREVER)); }
    bool try_lock_shared() { return try_lock_shared_for(std::chrono::seconds(0)); }
    bool try_lock_shared_for(timeout limit) { return detail::check_unless(YFS_RETRY, acquire(YFS_SHARED, limit.ms)); }
    template <class Clock, class Span> bool try_lock_shared_until(std::chrono::time_point<Clock, Span> deadline) {
        return try_lock_shared_for(deadline - Clock::now());
    }
    void unlock_shared() noexcept { unlock(); }

    // The fencing token. Throws unless the lock is held.
    uint64_t token() const {
        uint64_t current;
        check(lock_client_check(client_, name_.bytes.data(), name_.bytes.size(), 0, &current));
        return current;
    }

private:
    int acquire(int mode, uint32_t ms) {
        yfs_lock wanted = detail::view(name_, mode);
        return lock_client_acquire_all(client_, &wanted, 1, ms, nullptr);
    }

    yfs_lock_client *client_;
    name name_;
};

// A lock server inside this process. Destroying it stops it.
class lock_server {
public:
    explicit lock_server(const std::string &address) : handle_(nullptr, lock_server_free) {
        yfs_lock_server *made;
        check(lock_server_new(address.c_str(), &made));
        handle_.reset(made);
    }

    // Serves locks on your own RPC server.
    explicit lock_server(yfs_rpcs &server, const std::string &options = "") : handle_(nullptr, lock_server_free) {
        yfs_lock_server *made;
        check(lock_server_attach(&server, options.c_str(), &made));
        handle_.reset(made);
    }

    uint16_t port() const noexcept { return lock_server_port(handle_.get()); }
    std::string address() const { return handle_ ? lock_server_address(handle_.get()) : ""; }

    // Reads the access file and the TLS files again. If it throws, the old ones stay in force.
    void reload() { check(lock_server_reload(handle_.get())); }

    yfs_metrics metrics() const {
        yfs_metrics figures;
        figures.size = sizeof figures;
        check(lock_server_metrics(handle_.get(), &figures));
        return figures;
    }

private:
    std::unique_ptr<yfs_lock_server, void (*)(yfs_lock_server *)> handle_;
};

} // namespace yfs

#endif
