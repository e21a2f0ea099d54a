// A queue between threads. deq waits for an item; with a limit, enq waits for room.
#ifndef YFS_COMPAT_FIFO_H
#define YFS_COMPAT_FIFO_H

#include <deque>

#include "slock.h"

template <class T> class fifo {
public:
    // A limit of 0 means none.
    fifo(int limit = 0) : limit_(limit > 0 ? static_cast<size_t>(limit) : items_.max_size()) {
        pthread_mutex_init(&mutex_, NULL);
        pthread_cond_init(&item_added_, NULL);
        pthread_cond_init(&item_removed_, NULL);
    }

    // The condition variables are not destroyed: glibc would wait for ever for a thread that is
    // still in deq, as the consumer of a global queue is at exit. They own no resources.
    ~fifo() {}

    // False if the queue is full and `blocking` is off.
    bool enq(T item, bool blocking = true) {
        ScopedLock held(&mutex_);
        while (items_.size() >= limit_) {
            if (!blocking) return false;
            pthread_cond_wait(&item_removed_, &mutex_);
        }
        items_.push_back(item);
        pthread_cond_signal(&item_added_);
        return true;
    }

    void deq(T *item) {
        ScopedLock held(&mutex_);
        while (items_.empty()) pthread_cond_wait(&item_added_, &mutex_);
        *item = items_.front();
        items_.pop_front();
        pthread_cond_signal(&item_removed_);
    }

    int size() {
        ScopedLock held(&mutex_);
        return static_cast<int>(items_.size());
    }

    void clear() {
        ScopedLock held(&mutex_);
        items_.clear();
        pthread_cond_broadcast(&item_removed_);
    }

private:
    std::deque<T> items_;
    size_t limit_;
    pthread_mutex_t mutex_;
    pthread_cond_t item_added_;
    pthread_cond_t item_removed_;
};

#endif
