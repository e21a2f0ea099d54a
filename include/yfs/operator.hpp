// Looking at a lock server and putting it right, for C++11 and later. It adds to yfs.hpp.
#ifndef YFS_OPERATOR_HPP
#define YFS_OPERATOR_HPP

#include "../yfs.hpp"

namespace yfs {

// A yfs_status_row that owns its text.
struct status_row {
    std::string lock;
    uint64_t holder_count, waiter_count;
    int state, mode;
    uint64_t token;
    std::chrono::milliseconds age;
    uint64_t client;
    std::string address, host, label;
    uint32_t pid;
    bool has_lease, upgrading;
    uint32_t slot_count, take;
    std::vector<uint32_t> slots;
    std::string value;
    std::chrono::milliseconds minimum_left;
};

// The holders and waiters of one lock, or by default of all. `flags` are YFS_STATUS_ flags.
// It fetches a page at a time, so a long list takes little memory.
class status {
public:
    explicit status(lock_client &client, const name &lock = "", uint32_t flags = 0) : handle_(nullptr, yfs_status_free) {
        yfs_status *made;
        check(lock_client_status(client.get(), lock.bytes.data(), lock.bytes.size(), flags, &made));
        handle_.reset(made);
    }

    // False at the end.
    bool next(status_row &row) {
        yfs_status_row lent;
        lent.size = sizeof lent;
        if (!detail::check_unless(YFS_NOENT, yfs_status_next(handle_.get(), &lent))) return false;
        row = status_row{copy(lent.lock), lent.holder_count, lent.waiter_count, lent.state, lent.mode, lent.token,
                         std::chrono::milliseconds(lent.age_ms), lent.client, copy(lent.address), copy(lent.host),
                         copy(lent.label), lent.pid, lent.has_lease, lent.upgrading, lent.slot_count, lent.take,
                         std::vector<uint32_t>(lent.slots, lent.slots + (lent.slots ? lent.take : 0)), copy(lent.value),
                         std::chrono::milliseconds(lent.minimum_left_ms)};
        return true;
    }

private:
    static std::string copy(yfs_bytes lent) { return std::string(lent.bytes, lent.length); }

    std::unique_ptr<yfs_status, void (*)(yfs_status *)> handle_;
};

// False if nobody held it.
inline bool break_lock(lock_client &client, const name &lock, bool force = false) {
    return detail::check_unless(YFS_NOENT, lock_client_break(client.get(), lock.bytes.data(), lock.bytes.size(), force));
}

// False if that client has no session.
inline bool evict(lock_client &client, uint64_t evicted) {
    return detail::check_unless(YFS_NOENT, lock_client_evict(client.get(), evicted));
}

} // namespace yfs

#endif
