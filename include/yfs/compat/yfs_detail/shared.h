// An owning pointer that is cheap to copy. C++98 has no std::shared_ptr.
#ifndef YFS_COMPAT_SHARED_H
#define YFS_COMPAT_SHARED_H

#include "prelude.h"

namespace yfs_compat {

template <class T> class shared {
public:
    shared() : record_(NULL) {}

    shared(T *object, void (*destroy)(T *)) : record_(new (std::nothrow) record(object, destroy)) {
        if (record_) return;
        destroy(object);
        throw std::bad_alloc();
    }

    shared(const shared &other) : record_(other.record_) {
        if (record_) __atomic_add_fetch(&record_->owners, 1, __ATOMIC_RELAXED);
    }

#if __cplusplus >= 201103L
    shared(shared &&other) noexcept : record_(other.record_) { other.record_ = NULL; }
#endif

    shared &operator=(shared other) {
        std::swap(record_, other.record_);
        return *this;
    }

    ~shared() {
        if (!record_ || __atomic_sub_fetch(&record_->owners, 1, __ATOMIC_ACQ_REL) > 0) return;
        record_->destroy(record_->object);
        delete record_;
    }

    // NULL if it was made empty, or has been moved from.
    T *get() const { return record_ ? record_->object : NULL; }

    bool is_only_owner() const { return record_ && __atomic_load_n(&record_->owners, __ATOMIC_ACQUIRE) == 1; }

private:
    struct record {
        record(T *owned, void (*destroyer)(T *)) : object(owned), destroy(destroyer), owners(1) {}
        T *object;
        void (*destroy)(T *);
        size_t owners;
    };

    record *record_;
};

} // namespace yfs_compat

#endif
