// The lab's lock client, over the lock core.
#ifndef YFS_COMPAT_LOCK_CLIENT_H
#define YFS_COMPAT_LOCK_CLIENT_H

#include "yfs_detail/lock_session.h"

namespace yfs_compat {

// Acts as an rpcc*, and binds when it is first used.
class lazy_rpcc : noncopyable {
public:
    explicit lazy_rpcc(const std::string &address) : address_(address), client_(NULL) {
        pthread_mutex_init(&mutex_, NULL);
    }
    ~lazy_rpcc() { delete client_; }

    rpcc *operator->() const { return *this; }

    operator rpcc *() const {
        ScopedLock held(&mutex_);
        if (!client_) {
            sockaddr_in server;
            make_sockaddr(address_.c_str(), &server);
            client_ = new rpcc(server);
            client_->bind();
        }
        return client_;
    }

private:
    const std::string address_;
    mutable pthread_mutex_t mutex_;
    mutable rpcc *client_;
};

} // namespace yfs_compat

class lock_client {
public:
    // The address is "[host:]port", or any other that lock_client_new takes.
    lock_client(std::string address) : cl(address), session_(address) {}
    virtual ~lock_client() {}

    // Waits as long as it takes.
    virtual lock_protocol::status acquire(lock_protocol::lockid_t lid) { return session_.acquire(lid); }
    virtual lock_protocol::status release(lock_protocol::lockid_t lid) { return session_.release(lid); }
    // The server's count of grants, or a negative status.
    virtual lock_protocol::status stat(lock_protocol::lockid_t lid) { return session_.stat(lid); }

    // For the rest of the C API: tokens, timeouts, named locks. NULL if the server cannot be reached.
    virtual yfs_lock_client *native_handle() { return session_.handle(); }

protected:
    // For a subclass that speaks a protocol of its own.
    yfs_compat::lazy_rpcc cl;

private:
    yfs_compat::lock_session session_;
};

#endif
