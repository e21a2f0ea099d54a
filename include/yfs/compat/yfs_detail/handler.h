// From a call in the C API to a method of the user's.
#ifndef YFS_COMPAT_HANDLER_H
#define YFS_COMPAT_HANDLER_H

#include "rpcc.h"

class handler {
public:
    virtual ~handler() {}
    virtual int fn(unmarshall &arguments, marshall &result) = 0;
};

namespace yfs_compat {

// Room for an argument or a result. It starts zeroed, so a result that a handler never sets leaks nothing.
template <class T> struct slot {
    slot() : value() {}
    T value;
};
template <class T> struct slot<const T &> : slot<T> {};

// A string is moved into a method that takes it by value. A type of the user's may have no way to be.
template <class T> T &passed(T &argument) { return argument; }
#if __cplusplus >= 201103L
inline std::string &&passed(std::string &argument) { return static_cast<std::string &&>(argument); }
#endif

#define YFS_READ(n) \
    slot<A##n> a##n; \
    arguments >> a##n.value;
#define YFS_VALUE_AND(n) yfs_compat::passed(a##n.value),
#define YFS_INVOKE(REPEAT)                                                                                  \
    template <class S, class R REPEAT(YFS_AND_CLASS, YFS_SPACE)>                                            \
    int invoke_method(S *object, int (S::*method)(REPEAT(YFS_TYPE_AND, YFS_SPACE) R &), unmarshall &arguments, \
                      marshall &reply) {                                                                    \
        REPEAT(YFS_READ, YFS_SPACE)                                                                         \
        if (!arguments.okdone()) return rpc_const::unmarshal_args_failure;                                  \
        slot<R> result;                                                                                     \
        const int status = (object->*method)(REPEAT(YFS_VALUE_AND, YFS_SPACE) result.value);                \
        reply << result.value;                                                                              \
        return status;                                                                                      \
    }
YFS_FOR_EACH_ARITY(YFS_INVOKE)
#undef YFS_INVOKE
#undef YFS_VALUE_AND
#undef YFS_READ

template <class S, class Method> class method_handler : public handler {
public:
    method_handler(S *object, Method method) : object_(object), method_(method) {}
    int fn(unmarshall &arguments, marshall &result) { return invoke_method(object_, method_, arguments, result); }

private:
    S *object_;
    Method method_;
};

// A handler as the library holds it. It can outlive its rpcs, and so has its own copy of the faults.
class registration : noncopyable {
public:
    explicit registration(handler *owned) : refusing(false), flaky(false), handler_(owned) {}
    ~registration() { delete handler_; }

    // No exception may unwind into the library.
    static int serve(void *self, yfs_unmarshall *arguments, yfs_marshall *result) {
        try {
            return static_cast<registration *>(self)->answer(arguments, result);
        } catch (const std::exception &error) {
            return marshall_fail(result, error.what());
        } catch (...) {
            return marshall_fail(result, "the handler threw an exception");
        }
    }

    static void destroy(void *self) { delete static_cast<registration *>(self); }

    relaxed<bool> refusing, flaky;

private:
    // The lab's figures for set_reliable(false).
    enum { MAX_DELAY_MICROSECONDS = 27000, FAILING_PERCENT = 10 };

    int answer(yfs_unmarshall *lent_arguments, yfs_marshall *lent_result) {
        if (const char *cause = fault()) return marshall_fail(lent_result, cause);
        // The handler may keep a copy of its unmarshall, which must then own the bytes.
        yfs_unmarshall *own = NULL;
        require(unmarshall_new(NULL, 0, &own), "unmarshall");
        unmarshall_swap(own, lent_arguments);
        unmarshall arguments;
        arguments.reset(own);
        marshall result;
        const int status = handler_->fn(arguments, result);
        // The status alone would not do: it is also -ENOENT, from a handler that ran.
        if (!arguments.okdone()) {
            unmarshall_fail(lent_arguments, arguments.ok() ? "bytes are left over" : "bytes are missing");
        }
        result.move_to(lent_result);
        return status;
    }

    const char *fault() const {
        if (refusing.get()) return "refused by set_reachable(false); the call did not run";
        if (!flaky.get()) return NULL;
        usleep(static_cast<useconds_t>(random() % MAX_DELAY_MICROSECONDS));
        return random() % 100 < FAILING_PERCENT ? "dropped by set_reliable(false); the call did not run" : NULL;
    }

    handler *handler_;
};

} // namespace yfs_compat

#endif
