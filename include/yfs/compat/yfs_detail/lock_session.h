// A lock client of the C API's, as the lab's classes need it.
#ifndef YFS_COMPAT_LOCK_SESSION_H
#define YFS_COMPAT_LOCK_SESSION_H

#include "../rpc.h"

#if __has_include(<lock_protocol.h>)
#include <lock_protocol.h>
#else
#include "../lock_protocol.h"
#endif

namespace yfs_compat {

inline std::string with_option(const std::string &address, const std::string &name, const std::string &value) {
    const size_t options = address.find('?');
    if (options == std::string::npos) return address + '?' + name + '=' + value;
    return address.find(name + '=', options) == std::string::npos ? address + '&' + name + '=' + value : address;
}

inline std::string with_lab_defaults(const std::string &address) {
    // The editions of the lab number stat differently, and an original server aborts on a wrong number.
    char number[sizeof "0xffffffff"];
    snprintf(number, sizeof number, "%#x", static_cast<unsigned int>(lock_protocol::stat));
    // A timeout that is given also waits for a server that starts late, as the lab's scripts expect.
    return with_option(with_option(address, "stat_procedure", number), "timeout", "10s");
}

// It connects at its first use, since the lab's constructors have no way to report a failure.
class lock_session : noncopyable {
public:
    explicit lock_session(const std::string &address, yfs_return_fn on_return = NULL, void *user = NULL)
        : address_(with_lab_defaults(address)), on_return_(on_return), user_(user), client_(NULL) {
        pthread_mutex_init(&connecting_, NULL);
    }

    ~lock_session() { lock_client_free(client_); }

    int acquire(uint64_t lid) {
        const int status = connect();
        return lab_status(status == YFS_OK ? lock_client_acquire(client_, lid) : status);
    }

    int release(uint64_t lid) { return connected() ? lab_status(lock_client_release(client_, lid)) : YFS_IOERR; }

    // The server's count of grants, or a negative status.
    int stat(uint64_t lid) {
        uint64_t grants = 0;
        int status = connect();
        if (status == YFS_OK) status = lock_client_stat(client_, lid, &grants);
        if (status != YFS_OK) return status < 0 ? lab_status(status) : YFS_HANDLER;
        return static_cast<int>(grants & 0x7fffffff);
    }

    // NULL if the server cannot be reached.
    yfs_lock_client *handle() { return connect() == YFS_OK ? client_ : NULL; }

private:
    bool connected() const { return __atomic_load_n(&client_, __ATOMIC_ACQUIRE) != NULL; }

    int connect() {
        if (connected()) return YFS_OK;
        ScopedLock held(&connecting_);
        if (connected()) return YFS_OK;
        yfs_lock_client *client = NULL;
        int status = lock_client_new(address_.c_str(), &client);
        if (status == YFS_OK && on_return_) status = lock_client_on_return(client, on_return_, user_, NULL);
        if (status == YFS_OK) {
            __atomic_store_n(&client_, client, __ATOMIC_RELEASE);
        } else {
            // The lab's client prints here too, and most of its callers ignore statuses.
            fprintf(stderr, "lock_client: %s\n", yfs_last_error());
            lock_client_free(client);
        }
        return status;
    }

    const std::string address_;
    const yfs_return_fn on_return_;
    void *const user_;
    pthread_mutex_t connecting_;
    yfs_lock_client *client_;
};

} // namespace yfs_compat

#endif
