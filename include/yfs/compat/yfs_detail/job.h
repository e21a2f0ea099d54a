// A method call, packed up to run on another thread.
#ifndef YFS_COMPAT_JOB_H
#define YFS_COMPAT_JOB_H

#include "arity.h"
#include "prelude.h"

namespace yfs_compat {

class job {
public:
    virtual ~job() {}
    virtual void run() = 0;
};

#define YFS_MEMBER(n) A##n m##n;
#define YFS_MEMBER_NAME(n) m##n
#define YFS_AND_INITIALIZER(n) , m##n(a##n)
#define YFS_NEW_JOB(REPEAT)                                                                        \
    template <class C, class Method REPEAT(YFS_AND_CLASS, YFS_SPACE)>                              \
    job *new_job(C *target, Method member REPEAT(YFS_AND_PARAMETER, YFS_SPACE)) {                  \
        struct packed : job {                                                                      \
            C *object;                                                                             \
            Method method;                                                                         \
            REPEAT(YFS_MEMBER, YFS_SPACE)                                                          \
            packed(C *o, Method m REPEAT(YFS_AND_PARAMETER, YFS_SPACE))                            \
                : object(o), method(m) REPEAT(YFS_AND_INITIALIZER, YFS_SPACE) {}                   \
            void run() { (object->*method)(REPEAT(YFS_MEMBER_NAME, YFS_COMMA)); }                  \
        };                                                                                         \
        return new packed(target, member REPEAT(YFS_AND_ARGUMENT, YFS_SPACE));                     \
    }
YFS_FOR_EACH_ARITY(YFS_NEW_JOB)
#undef YFS_NEW_JOB
#undef YFS_AND_INITIALIZER
#undef YFS_MEMBER_NAME
#undef YFS_MEMBER

// The job is freed even if it ends in pthread_exit.
inline void run_and_delete(job *work) {
    struct owner {
        job *owned;
        ~owner() { delete owned; }
    } const guard = {work};
    guard.owned->run();
}

} // namespace yfs_compat

#endif
