// The lab's caching lock client, over the lock core's cache=on.
#ifndef YFS_COMPAT_LOCK_CLIENT_CACHE_H
#define YFS_COMPAT_LOCK_CLIENT_CACHE_H

#include "yfs_detail/lock_session.h"

#if __has_include(<lock_client.h>)
#include <lock_client.h>
#else
#include "lock_client.h"
#endif

class lock_release_user {
public:
    virtual ~lock_release_user() {}
    // Runs before the lock goes back to the server, which waits for it: in release, or on a library thread.
    virtual void dorelease(lock_protocol::lockid_t) = 0;
};

class lock_client_cache : public lock_client {
public:
    // `user` must outlive the client, whose cached locks go back when it is deleted or the program exits.
    lock_client_cache(std::string address, lock_release_user *user = NULL)
        : lock_client(address),
          cache_(yfs_compat::with_option(address, "cache", "on"), user ? before_return : NULL, user) {}

    lock_protocol::status acquire(lock_protocol::lockid_t lid) { return cache_.acquire(lid); }
    // Keeps the lock here until another client asks for it.
    lock_protocol::status release(lock_protocol::lockid_t lid) { return cache_.release(lid); }
    lock_protocol::status stat(lock_protocol::lockid_t lid) { return cache_.stat(lid); }
    yfs_lock_client *native_handle() { return cache_.handle(); }

private:
    // No exception may unwind into the library.
    static void before_return(void *user, const char *name, size_t length, uint64_t) {
        try {
            // A lock that was taken by name, through native_handle, may have no id.
            const std::string text(name, length);
            const lock_protocol::lockid_t lid = strtoull(text.c_str(), NULL, 10);
            char canonical[sizeof "18446744073709551615"];
            snprintf(canonical, sizeof canonical, "%llu", static_cast<unsigned long long>(lid));
            if (text == canonical) static_cast<lock_release_user *>(user)->dorelease(lid);
        } catch (...) {
            fputs("lock_client_cache: dorelease threw an exception; the lock goes back all the same\n", stderr);
        }
    }

    yfs_compat::lock_session cache_;
};

#endif
