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

class noncopyable {
    noncopyable(const noncopyable &);
    noncopyable &operator=(const noncopyable &);

protected:
    noncopyable() {}
};

} // namespace yfs_compat

#endif
