// What a call gives when its server has been restarted.
#ifndef YFS_COMPAT_RESTART_H
#define YFS_COMPAT_RESTART_H

#include "library.h"
#include "timespec.h"

namespace yfs_compat {

inline int64_t monotonic_ms() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return nanoseconds(now) / NANOSECONDS_PER_MILLISECOND;
}

// The lab's client resends only after 1, 3, 7... seconds, so a call that is in flight at a restart
// tends to time out before it meets the new server. Failure detectors rely on that: they take
// oldsrv_failure for a peer that is alive. Ours resends at once, and so has to turn the refusal of
// such a call into a timeout.
//
// The reply does not say when the new server came up. But one that is up refuses at once, so a call
// that had to wait for its refusal began before that.
class restart_filter {
public:
    restart_filter() : refused_(false), next_dial_(0) {}

    struct call {
        int64_t prompt_until;
        bool follows_refusal;
    };

    call begin(int64_t now, int64_t timeout) const {
        // A program with a long timeout may be on a slow machine, where "at once" takes longer.
        const int64_t share = timeout / TIMEOUT_PER_PROMPT_WAIT;
        const int64_t wait = std::min<int64_t>(std::max<int64_t>(share, MIN_PROMPT_MS), MAX_PROMPT_MS);
        const call begun = {std::max(now, next_dial_.get()) + wait, refused_.get()};
        return begun;
    }

    // The status for the program, given the library's.
    int end(call begun, int64_t now, int status) {
        if (lab_status(status) == YFS_TIMEOUT) next_dial_.set(now + MAX_REDIAL_PAUSE_MS);
        if (status != YFS_SERVER_RESTARTED) return lab_status(status);
        refused_.set(true);
        return begun.follows_refusal || now < begun.prompt_until ? YFS_SERVER_RESTARTED : YFS_TIMEOUT;
    }

private:
    enum {
        TIMEOUT_PER_PROMPT_WAIT = 50,
        MIN_PROMPT_MS = 100,
        // The lab's first resend. Until then its own client would be refused too.
        MAX_PROMPT_MS = 1000,
        // After a call that got no answer, the library may wait this long before it dials again.
        MAX_REDIAL_PAUSE_MS = 400
    };

    relaxed<bool> refused_;
    relaxed<int64_t> next_dial_;
};

} // namespace yfs_compat

#endif
