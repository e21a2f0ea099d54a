// The lab's RPC client.
#ifndef YFS_COMPAT_RPCC_H
#define YFS_COMPAT_RPCC_H

#include "../marshall.h"
#include "arity.h"
#include "restart.h"

class rpc_const {
public:
    static const unsigned int bind = 1;
    static const int timeout_failure = YFS_TIMEOUT;
    static const int unmarshal_args_failure = YFS_BAD_ARGUMENTS;
    static const int unmarshal_reply_failure = YFS_BAD_REPLY;
    static const int atmostonce_failure = YFS_FORGOTTEN;
    static const int oldsrv_failure = YFS_SERVER_RESTARTED;
    static const int bind_failure = YFS_BIND;
    static const int cancel_failure = YFS_CANCELLED;
    static const int unreachable_failure = YFS_UNREACHABLE;
};

namespace yfs_compat {

// In the Raft editions of the lab, a call across a partition fails at once.
#ifdef YFS_COMPAT_FAIL_FAST
const bool FAIL_FAST = true;
const int DEFAULT_TIMEOUT_MS = 10000;
#else
const bool FAIL_FAST = false;
const int DEFAULT_TIMEOUT_MS = 120000;
#endif

struct timeout {
    int to;
};

// A template, because only its static members can be defined in a C++98 header.
template <class Unused> struct timeouts {
    static const timeout to_max, to_min;
};
template <class Unused> const timeout timeouts<Unused>::to_max = {DEFAULT_TIMEOUT_MS};
template <class Unused> const timeout timeouts<Unused>::to_min = {1000};

// The lab's constructors seed random(). A file system that leans on that would otherwise
// choose the same inode numbers in every client.
inline void seed_random() {
    timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    srandom(static_cast<unsigned int>(now.tv_nsec ^ getpid()));
}

} // namespace yfs_compat

class rpcc : public yfs_compat::timeouts<void>, yfs_compat::noncopyable {
public:
    typedef yfs_compat::timeout TO;

    static TO to(int milliseconds) {
        const TO limit = {milliseconds};
        return limit;
    }

    // Does not contact the server; bind does.
    rpcc(sockaddr_in server, bool retransmit = true) : client_(NULL), reachable_(true), calls_(0) {
        char host[INET_ADDRSTRLEN];
        std::ostringstream address;
        address.imbue(std::locale::classic());
        address << inet_ntop(AF_INET, &server.sin_addr, host, sizeof host) << ':' << ntohs(server.sin_port)
                << (retransmit ? "" : "?retransmit=off");
        yfs_compat::require(rpcc_new(address.str().c_str(), &client_), "rpcc");
        yfs_compat::seed_random();
    }

    ~rpcc() { rpcc_free(client_); }

    int bind(TO limit = to_max) {
        if (refuses()) return rpc_const::unreachable_failure;
        return yfs_compat::lab_status(rpcc_bind(client_, milliseconds(limit)));
    }

    unsigned int id() const { return rpcc_id(client_); }
    int islossy() const { return rpcc_islossy(client_); }
    void cancel() { rpcc_cancel(client_); }

    // How many calls have been made.
    int count() const { return calls_.get(); }

    bool reachable() const { return reachable_.get(); }
    void set_reachable(bool value) {
        reachable_.set(value);
        if (!yfs_compat::FAIL_FAST) rpcc_set_reachable(client_, value);
    }

    // call(procedure, arguments..., result [, timeout]) returns the handler's status, or a negative one.
#define YFS_CONST_PARAMETER_AND(n) const A##n &a##n,
#define YFS_WRITE(n) request << a##n;
#define YFS_CALL(REPEAT)                                                                                       \
    template <class R REPEAT(YFS_AND_CLASS, YFS_SPACE)>                                                        \
    int call(unsigned int procedure, REPEAT(YFS_CONST_PARAMETER_AND, YFS_SPACE) R &result, TO limit = to_max) { \
        marshall request;                                                                                      \
        REPEAT(YFS_WRITE, YFS_SPACE)                                                                           \
        return call_m(procedure, request, result, limit);                                                      \
    }
    YFS_FOR_EACH_ARITY(YFS_CALL)
#undef YFS_CALL
#undef YFS_WRITE
#undef YFS_CONST_PARAMETER_AND

    template <class R> int call_m(unsigned int procedure, marshall &request, R &result, TO limit) {
        unmarshall reply;
        const int status = call1(procedure, request, reply, limit);
        if (status < 0) return status;
        reply >> result;
        return reply.okdone() ? status : YFS_BAD_REPLY;
    }

    int call1(unsigned int procedure, marshall &request, unmarshall &reply, TO limit) {
        const yfs_compat::restart_filter::call begun = restarts_.begin(yfs_compat::monotonic_ms(), limit.to);
        calls_.increment();
        if (refuses()) return rpc_const::unreachable_failure;
        yfs_unmarshall *result = NULL;
        const yfs_marshall *arguments = static_cast<const marshall &>(request).native_handle();
        const int status = rpcc_call(client_, procedure, arguments, &result, milliseconds(limit));
        if (status < 0) return restarts_.end(begun, yfs_compat::monotonic_ms(), status);
        reply.reset(result);
        return status;
    }

    yfs_rpcc *native_handle() { return client_; }

private:
    static uint32_t milliseconds(TO limit) { return limit.to > 0 ? static_cast<uint32_t>(limit.to) : 0; }
    bool refuses() const { return !reachable() && yfs_compat::FAIL_FAST; }

    yfs_rpcc *client_;
    yfs_compat::relaxed<bool> reachable_;
    yfs_compat::relaxed<int> calls_;
    yfs_compat::restart_filter restarts_;
};

#endif
