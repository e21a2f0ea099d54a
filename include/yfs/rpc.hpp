// Typed calls for C++17 and later, over yfs.h, whose rules for threads, blocking and forks apply.
// Failures are thrown as yfs::error, whose status says whether the call ran.
//
//     constexpr yfs::rpc::procedure<int(int, int)> add{0x5001};
//     server.handle(add, [](int a, int b) { return a + b; });
//     int sum = client.call(add(2, 3));
#ifndef YFS_RPC_HPP
#define YFS_RPC_HPP

#include <poll.h>
#include <stdlib.h>

#include <mutex>

#include "marshal.hpp"

namespace yfs::rpc {

namespace detail {

template <auto Free> struct freed_by {
    template <class T> void operator()(T *handle) const { Free(handle); }
};

using message = std::unique_ptr<yfs_marshall, freed_by<marshall_free>>;
using received = std::unique_ptr<yfs_unmarshall, freed_by<unmarshall_free>>;

// Conversions that C++ allows and nobody means: "text" to a bool, 2.5 to an integer, and 64 bits to fewer.
template <class Given, class Wanted> constexpr bool is_mistaken() {
    if constexpr (!std::is_integral_v<Wanted>) return false;
    else if constexpr (std::is_integral_v<Given>) return sizeof(Given) > std::max(sizeof(Wanted), sizeof(int));
    else return std::is_pointer_v<Given> || std::is_floating_point_v<Given>;
}

template <class T> T read_argument(yfs_unmarshall *in) {
    if constexpr (std::is_same_v<T, std::string_view>) return yfs::detail::borrow_string(in);
    else return yfs::unmarshal<T>(in);
}

} // namespace detail

// A procedure with its arguments, as in add(2, 3). Each call of it is a new call.
template <class Result> class request {
public:
    template <class... Arguments>
    explicit request(uint32_t procedure, const Arguments &...arguments) : procedure_(procedure), bytes_(marshall_new()) {
        yfs::marshal(bytes_.get(), arguments...);
    }

private:
    friend class client;

    uint32_t procedure_;
    detail::message bytes_;
};

// Declare each once, in a header that the client and the server share.
template <class Signature> struct procedure;

template <class Result, class... Arguments> struct procedure<Result(Arguments...)> {
    request<Result> operator()(const std::decay_t<Arguments> &...arguments) const {
        return request<Result>(number, arguments...);
    }

    template <class... Given,
              class = std::enable_if_t<(detail::is_mistaken<std::decay_t<Given>, std::decay_t<Arguments>>() || ...)>>
    void operator()(Given &&...) const = delete;

    uint32_t number;
};

// How a call ended.
template <class Result> class reply {
public:
    // YFS_OK, a negative status of the library, or a positive one of a handler that is not typed.
    int status() const noexcept { return status_; }

    // Gives the result, once, or throws what client::call would have.
    Result get() {
        if (status_ != YFS_OK) throw error(status_, cause_.c_str());
        try {
            if constexpr (std::is_void_v<Result>) {
                check(unmarshall_done(bytes_.get()));
            } else {
                Result result = yfs::unmarshal<Result>(bytes_.get());
                check(unmarshall_done(bytes_.get()));
                return result;
            }
        } catch (const error &cause) {
            // YFS_BAD_ARGUMENTS would say that the call did not run.
            throw error(YFS_BAD_REPLY, cause.what());
        }
    }

private:
    friend class client;

    reply(int status, yfs_unmarshall *bytes) : status_(status), bytes_(bytes) {
        if (status < 0) cause_ = yfs_last_error();
        if (status > 0) cause_ = "the handler gave status " + std::to_string(status);
    }

    int status_;
    detail::received bytes_;
    std::string cause_;
};

// A client of one server, for any number of threads.
class client {
public:
    // Blocks until it has reached the server. `limit` bounds that, and each call that names no other.
    explicit client(const std::string &address, timeout limit = std::chrono::seconds(10)) : limit_(limit) {
        yfs_rpcc *made;
        check(rpcc_new(address.c_str(), &made));
        handle_.reset(made);
        check(rpcc_bind(made, limit.ms));
    }

    // Blocks until the result is there.
    template <class Result> Result call(const request<Result> &what, std::optional<timeout> limit = {}) {
        yfs_unmarshall *result = nullptr;
        int status = rpcc_call(get(), what.procedure_, what.bytes_.get(), &result, limit.value_or(limit_).ms);
        return reply<Result>(status, result).get();
    }

    // Starts a call and returns its number. dispatch() or wait() gives `done` its reply<Result>, exactly
    // once, unless the client is destroyed first.
    template <class Result, class Callback>
    uint64_t start(const request<Result> &what, Callback done, std::optional<timeout> limit = {}) {
        auto next = std::make_unique<callback<Result, Callback>>(std::move(done));
        // Held meanwhile, since another thread may be dispatching.
        std::lock_guard<std::mutex> held(mutex_);
        uint64_t started;
        check(rpcc_start(get(), what.procedure_, what.bytes_.get(), limit.value_or(limit_).ms, &started));
        started_.emplace(started, std::move(next));
        return started;
    }

    // Ends a started call with YFS_CANCELLED. False if it has ended already.
    bool cancel(uint64_t started) { return yfs::detail::check_unless(YFS_NOENT, rpcc_cancel_call(get(), started)); }

    // Polls readable when dispatch() has something to do. It belongs to the client.
    int fd() {
        int descriptor;
        check(rpcc_fd(get(), &descriptor));
        return descriptor;
    }

    // Runs the callbacks of the calls that have ended, and does not block. Their exceptions pass through.
    // They may start and make calls, but must not destroy the client.
    void dispatch() {
        uint64_t ended;
        int status;
        yfs_unmarshall *result = nullptr;
        while (yfs::detail::check_unless(YFS_NOENT, rpcc_next(get(), &ended, &status, &result))) {
            take_continuation(ended)->run(status, std::exchange(result, nullptr));
        }
    }

    // Dispatches until no started call is left. No other thread may dispatch meanwhile.
    void wait() {
        pollfd readable = {fd(), POLLIN, 0};
        for (dispatch(); has_started(); dispatch()) poll(&readable, 1, -1);
    }

    // For the rest of the C API, but not for rpcc_start and rpcc_next.
    yfs_rpcc *get() const noexcept { return handle_.get(); }

private:
    // A std::function could not hold a callback that owns a promise.
    struct continuation {
        virtual ~continuation() = default;
        virtual void run(int status, yfs_unmarshall *result) = 0;
    };

    template <class Result, class Callback> struct callback : continuation {
        explicit callback(Callback given) : done(std::move(given)) {}
        void run(int status, yfs_unmarshall *result) override { done(reply<Result>(status, result)); }

        Callback done;
    };

    std::unique_ptr<continuation> take_continuation(uint64_t ended) {
        std::lock_guard<std::mutex> held(mutex_);
        auto next = std::move(started_.at(ended));
        started_.erase(ended);
        return next;
    }

    bool has_started() {
        std::lock_guard<std::mutex> held(mutex_);
        return !started_.empty();
    }

    timeout limit_;
    std::mutex mutex_;
    std::unordered_map<uint64_t, std::unique_ptr<continuation>> started_;
    std::unique_ptr<yfs_rpcc, detail::freed_by<rpcc_free>> handle_;
};

// Who made a call.
struct peer {
    std::string address;
    // Under TLS, the name in its certificate.
    std::optional<std::string> name;
    // On a Unix socket.
    std::optional<int64_t> uid, pid;
};

// The call that this thread's handler is serving. It is valid until that handler returns.
class current_call {
public:
    current_call() : call_(rpcs_current_call()) {
        if (!call_) throw error(YFS_INVALID, "this thread is not running a handler");
    }

    // How long the caller will still wait, which is also the limit to give a nested call.
    timeout time_left() const { return std::chrono::milliseconds(rpcs_call_time_left(call_)); }

    // Whether the caller has given up, so that nobody will read the result.
    bool abandoned() const { return rpcs_call_abandoned(call_); }

    peer caller() const {
        yfs_peer found = {};
        found.size = sizeof found;
        check(rpcs_call_peer(call_, &found));
        peer who = {found.address, {}, {}, {}};
        if (found.name) who.name = found.name;
        if (found.uid >= 0) who.uid = found.uid;
        if (found.pid >= 0) who.pid = found.pid;
        return who;
    }

private:
    const yfs_call *call_;
};

// Listens at once. Its destructor waits for running handlers, so declare it after whatever they use.
class server {
public:
    explicit server(const std::string &address) {
        yfs_rpcs *made;
        check(rpcs_new(address.c_str(), &made));
        handle_.reset(made);
    }

    // The handler runs on a pool thread, perhaps several at once, and may block. If it throws, the caller
    // gets YFS_HANDLER with the exception's text.
    template <class Signature, class Handler> void handle(procedure<Signature> which, Handler handler) {
        add(rpcs_reg, which, std::move(handler));
    }

    // For a handler that never blocks: it runs on the network thread.
    template <class Signature, class Handler> void handle_inline(procedure<Signature> which, Handler handler) {
        add(rpcs_reg_inline, which, std::move(handler));
    }

    template <class Signature> yfs_procedure_metrics metrics(procedure<Signature> which) const {
        yfs_procedure_metrics figures = {};
        figures.size = sizeof figures;
        check(rpcs_metrics(get(), which.number, &figures));
        return figures;
    }

    // Those of every procedure, in Prometheus's text format.
    std::string metrics_text() const {
        char *text;
        check(rpcs_metrics_text(get(), &text));
        return std::unique_ptr<char, detail::freed_by<::free>>(text).get();
    }

    // In the form that a client takes.
    std::string address() const { return rpcs_address(get()); }

    yfs_rpcs *get() const noexcept { return handle_.get(); }

private:
    template <class Result, class... Arguments, class Handler>
    void add(decltype(rpcs_reg) *reg, procedure<Result(Arguments...)> which, Handler handler) {
        static_assert(std::is_invocable_v<const Handler &, std::decay_t<Arguments>...>,
                      "the handler must take the procedure's arguments, and not be mutable");
        using Given = std::decay_t<std::invoke_result_t<const Handler &, std::decay_t<Arguments>...>>;
        // A view has a string's bytes, so it need not be copied into one.
        constexpr bool is_view = std::is_same_v<Result, std::string> && std::is_same_v<Given, std::string_view>;
        using Sent = std::conditional_t<is_view, Given, Result>;
        static_assert(std::is_invocable_r_v<Sent, const Handler &, std::decay_t<Arguments>...> &&
                          !detail::is_mistaken<Given, Result>(),
                      "the handler's result does not fit the procedure's");
        check(reg(get(), which.number, serve<Handler, Sent, std::decay_t<Arguments>...>,
                  new Handler(std::move(handler)), yfs::detail::destroy<Handler>));
    }

    // No exception may unwind into the library.
    template <class Handler, class Result, class... Arguments>
    static int serve(void *user, yfs_unmarshall *in, yfs_marshall *out) noexcept {
        bool has_run = false;
        auto fail = [&](const char *cause) { return has_run ? marshall_fail(out, cause) : unmarshall_fail(in, cause); };
        try {
            const Handler &handler = *static_cast<Handler *>(user);
            // Braces fix the order of the reads.
            std::tuple<Arguments...> arguments{detail::read_argument<Arguments>(in)...};
            check(unmarshall_done(in));
            has_run = true;
            if constexpr (std::is_void_v<Result>) {
                std::apply(handler, std::move(arguments));
            } else {
                yfs::marshal<Result>(out, std::apply(handler, std::move(arguments)));
            }
            return YFS_OK;
        } catch (const std::exception &cause) {
            return fail(cause.what());
        } catch (...) {
            return fail("an exception that is no std::exception");
        }
    }

    std::unique_ptr<yfs_rpcs, detail::freed_by<rpcs_free>> handle_;
};

} // namespace yfs::rpc

#endif
