// method_thread(object, detach, &C::method, arguments...) runs a method on a new thread.
#ifndef YFS_COMPAT_METHOD_THREAD_H
#define YFS_COMPAT_METHOD_THREAD_H

#include "yfs_detail/job.h"

namespace yfs_compat {

inline void *method_thread_main(void *work) {
    // As in the lab, a method that wants to be cancelled enables that itself.
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    run_and_delete(static_cast<job *>(work));
    return NULL;
}

inline pthread_t start_method_thread(job *work, bool detach) {
    pthread_t thread;
    if (int error = pthread_create(&thread, NULL, method_thread_main, work)) {
        delete work;
        throw std::runtime_error(std::string("method_thread: ") + strerror(error));
    }
    if (detach) pthread_detach(thread);
    return thread;
}

} // namespace yfs_compat

#define YFS_METHOD_THREAD(REPEAT)                                                                   \
    template <class C REPEAT(YFS_AND_CLASS, YFS_SPACE)>                                             \
    pthread_t method_thread(C *object, bool detach, void (C::*method)(REPEAT(YFS_TYPE, YFS_COMMA))  \
                            REPEAT(YFS_AND_PARAMETER, YFS_SPACE)) {                                 \
        return yfs_compat::start_method_thread(                                                     \
            yfs_compat::new_job(object, method REPEAT(YFS_AND_ARGUMENT, YFS_SPACE)), detach);       \
    }
YFS_FOR_EACH_ARITY(YFS_METHOD_THREAD)
#undef YFS_METHOD_THREAD

#endif
