// The C API, and its failures as exceptions.
#ifndef YFS_COMPAT_LIBRARY_H
#define YFS_COMPAT_LIBRARY_H

#include "prelude.h"

// yfs-port writes a yfs_port.h, which stands in for linking with the library.
#if __has_include("../yfs_port.h")
#include "../yfs_port.h"
#else
#include <yfs.h>
#endif

namespace yfs_compat {

// For the places where the lab's interface has no status to return, and its library aborts.
inline void require(int status, const char *who) {
    if (status != YFS_OK) throw std::runtime_error(std::string(who) + ": " + yfs_last_error());
}

// The lab has one code for a call that got no answer, whether or not it was ever sent.
inline int lab_status(int status) { return status == YFS_UNREACHABLE ? YFS_TIMEOUT : status; }

// A value that threads share without a mutex.
template <class T> class relaxed {
public:
    explicit relaxed(T value) : value_(value) {}
    T get() const { return __atomic_load_n(&value_, __ATOMIC_RELAXED); }
    void set(T value) { __atomic_store_n(&value_, value, __ATOMIC_RELAXED); }
    void increment() { __atomic_add_fetch(&value_, 1, __ATOMIC_RELAXED); }

private:
    T value_;
};

class noncopyable {
    noncopyable &operator=(const noncopyable &);

public:
    // Not defined, so a real copy does not link; in the lab it crashed. Before C++17,
    // `rpcc client = rpcc(address)` asks for this although it makes no copy.
    noncopyable(const noncopyable &);

protected:
    noncopyable() {}
};

} // namespace yfs_compat

#endif
