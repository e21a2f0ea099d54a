// The lab's RPC server.
#ifndef YFS_COMPAT_RPCS_H
#define YFS_COMPAT_RPCS_H

#include "../slock.h"
#include "handler.h"

namespace yfs_compat {

// lock_server overloads this, to have the lock core serve its procedures.
template <class S, class Method> void before_registering(yfs_rpcs *, unsigned int, S *, Method) {}

} // namespace yfs_compat

class rpcs : yfs_compat::noncopyable {
public:
    // Listens at once, on every interface or on the host in YFS_LISTEN_HOST; throws if it cannot.
    // Port 0 is a free one. A `count` above 0 prints statistics after every so many calls.
    rpcs(unsigned int port_number, int count = 0) : server_(NULL), reachable_(true), reliable_(true) {
        const char *host = getenv("YFS_LISTEN_HOST");
        std::ostringstream address;
        address.imbue(std::locale::classic());
        // Cut to 16 bits as in the lab, where some clients draw their port from a wider range.
        address << (host && *host ? host : "0.0.0.0") << ':' << static_cast<uint16_t>(port_number)
                << "?print_errors=on&count=" << (count > 0 ? count : 0);
        yfs_compat::require(rpcs_new(address.str().c_str(), &server_), "rpcs");
        pthread_mutex_init(&mutex_, NULL);
        yfs_compat::seed_random();
    }

    ~rpcs() {
        rpcs_stop(server_, STOP_PATIENCE_MS);
        rpcs_free(server_);
    }

    int port() const { return rpcs_port(server_); }

    // Serves `int S::method(arguments..., Result &)`, with up to seven arguments.
#define YFS_REG(REPEAT)                                                                                       \
    template <class S, class Owner REPEAT(YFS_AND_CLASS, YFS_SPACE), class R>                                 \
    void reg(unsigned int procedure, S *object, int (Owner::*method)(REPEAT(YFS_TYPE_AND, YFS_SPACE) R &)) { \
        reg_method<Owner>(procedure, object, method);                                                         \
    }
    YFS_FOR_EACH_ARITY(YFS_REG)
#undef YFS_REG

    // Takes ownership of the handler.
    void reg1(unsigned int procedure, handler *owned) {
        using yfs_compat::registration;
        ScopedLock held(&mutex_);
        registration *entry = new registration(owned);
        copy_faults(entry);
        yfs_compat::require(rpcs_reg(server_, procedure, registration::serve, entry, registration::destroy), "rpcs::reg");
        registered_[procedure] = entry;
    }

    void unreg_all() {
        ScopedLock held(&mutex_);
        for (registry::iterator it = registered_.begin(); it != registered_.end(); ++it) rpcs_unreg(server_, it->first);
        registered_.clear();
    }

    bool reachable() const { return reachable_.get(); }
    void set_reachable(bool value) {
        reachable_.set(value);
        if (yfs_compat::FAIL_FAST) spread_faults();
        else rpcs_set_reachable(server_, value);
    }

    // An unreliable server delays its calls, and fails a tenth of them.
    bool reliable() const { return reliable_.get(); }
    void set_reliable(bool value) {
        reliable_.set(value);
        spread_faults();
    }

    yfs_rpcs *native_handle() { return server_; }

private:
    // A handler that waits for a lock may never return, so the destructor cannot wait for ever.
    enum { STOP_PATIENCE_MS = 10000 };

    // The library owns the entries, and keeps each at least while it is registered.
    typedef std::map<unsigned int, yfs_compat::registration *> registry;

    template <class S, class Method> void reg_method(unsigned int procedure, S *object, Method method) {
        using yfs_compat::before_registering;
        before_registering(server_, procedure, object, method);
        reg1(procedure, new yfs_compat::method_handler<S, Method>(object, method));
    }

    void copy_faults(yfs_compat::registration *entry) const {
        entry->refusing.set(!reachable() && yfs_compat::FAIL_FAST);
        entry->flaky.set(!reliable());
    }

    void spread_faults() {
        ScopedLock held(&mutex_);
        for (registry::iterator it = registered_.begin(); it != registered_.end(); ++it) copy_faults(it->second);
    }

    yfs_rpcs *server_;
    pthread_mutex_t mutex_;
    registry registered_;
    yfs_compat::relaxed<bool> reachable_, reliable_;
};

#endif
