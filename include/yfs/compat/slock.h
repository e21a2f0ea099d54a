// ScopedLock holds a pthread mutex until the end of the scope.
#ifndef YFS_COMPAT_SLOCK_H
#define YFS_COMPAT_SLOCK_H

#include "yfs_detail/prelude.h"

struct ScopedLock {
    ScopedLock(pthread_mutex_t *mutex) : mutex_(mutex) { VERIFY(pthread_mutex_lock(mutex_) == 0); }
    ~ScopedLock() { VERIFY(pthread_mutex_unlock(mutex_) == 0); }

private:
    pthread_mutex_t *mutex_;
};

#endif
