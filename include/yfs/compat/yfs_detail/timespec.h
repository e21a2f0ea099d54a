// The lab's helpers for times. Spans are in milliseconds.
#ifndef YFS_COMPAT_TIMESPEC_H
#define YFS_COMPAT_TIMESPEC_H

#include "prelude.h"

namespace yfs_compat {

const int64_t NANOSECONDS_PER_SECOND = 1000000000;
const int64_t NANOSECONDS_PER_MILLISECOND = 1000000;

inline int64_t nanoseconds(const timespec &time) { return time.tv_sec * NANOSECONDS_PER_SECOND + time.tv_nsec; }

} // namespace yfs_compat

inline int cmp_timespec(const timespec &left, const timespec &right) {
    const int64_t lead = yfs_compat::nanoseconds(left) - yfs_compat::nanoseconds(right);
    return (lead > 0) - (lead < 0);
}

inline void add_timespec(const timespec &start, int span, timespec *end) {
    const int64_t sum = yfs_compat::nanoseconds(start) + span * yfs_compat::NANOSECONDS_PER_MILLISECOND;
    end->tv_sec = sum / yfs_compat::NANOSECONDS_PER_SECOND;
    end->tv_nsec = sum % yfs_compat::NANOSECONDS_PER_SECOND;
}

inline int diff_timespec(const timespec &end, const timespec &start) {
    const int64_t span = yfs_compat::nanoseconds(end) - yfs_compat::nanoseconds(start);
    return static_cast<int>(span / yfs_compat::NANOSECONDS_PER_MILLISECOND);
}

#endif
