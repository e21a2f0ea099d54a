// ThrPool runs method calls on a fixed number of threads. rpcs does not use it.
#ifndef YFS_COMPAT_THR_POOL_H
#define YFS_COMPAT_THR_POOL_H

#include "fifo.h"
#include "yfs_detail/job.h"
#include "yfs_detail/library.h"

class ThrPool : yfs_compat::noncopyable {
public:
    // When the queue is full, addObjJob waits, or returns false if `blocking` is off.
    ThrPool(int threads, bool blocking = true)
        : queue_(threads * QUEUED_PER_THREAD), blocking_(blocking), dropping_(false) {
        for (pthread_t thread; threads > 0; threads--) {
            if (int error = pthread_create(&thread, NULL, work, this)) {
                join();
                throw std::runtime_error(std::string("ThrPool: ") + strerror(error));
            }
            threads_.push_back(thread);
        }
    }

    // Runs the queued jobs first.
    ~ThrPool() {
        join();
        for (yfs_compat::job *late = NULL; queue_.size() > 0; delete late) queue_.deq(&late);
    }

    // Drops the queued jobs and waits for the running ones. Later jobs are refused.
    void destroy() {
        __atomic_store_n(&dropping_, true, __ATOMIC_RELAXED);
        join();
    }

#define YFS_ADD_JOB(REPEAT)                                                                  \
    template <class C REPEAT(YFS_AND_CLASS, YFS_SPACE)>                                      \
    bool addObjJob(C *object, void (C::*method)(REPEAT(YFS_TYPE, YFS_COMMA))                 \
                   REPEAT(YFS_AND_PARAMETER, YFS_SPACE)) {                                   \
        return add(yfs_compat::new_job(object, method REPEAT(YFS_AND_ARGUMENT, YFS_SPACE))); \
    }
    YFS_FOR_EACH_ARITY(YFS_ADD_JOB)
#undef YFS_ADD_JOB

private:
    // The lab's figure.
    enum { QUEUED_PER_THREAD = 100 };

    bool dropping() const { return __atomic_load_n(&dropping_, __ATOMIC_RELAXED); }

    bool add(yfs_compat::job *job) {
        if (!dropping() && queue_.enq(job, blocking_)) return true;
        delete job;
        return false;
    }

    // A null job ends the thread that takes it.
    static void *work(void *self) {
        ThrPool *pool = static_cast<ThrPool *>(self);
        for (yfs_compat::job *job = NULL; pool->queue_.deq(&job), job;) {
            if (pool->dropping()) delete job;
            else yfs_compat::run_and_delete(job);
        }
        return NULL;
    }

    void join() {
        for (size_t i = 0; i < threads_.size(); i++) queue_.enq(NULL);
        for (; !threads_.empty(); threads_.pop_back()) pthread_join(threads_.back(), NULL);
    }

    fifo<yfs_compat::job *> queue_;
    std::vector<pthread_t> threads_;
    bool blocking_;
    bool dropping_;
};

#endif
