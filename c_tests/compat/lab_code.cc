// Code in the style of the lab's solutions, which must compile without a warning in every dialect.
// It includes no system header, since lab code gets those through rpc.h.
#include "gettime.h"
#include "jsl_log.h"
#include "lang/algorithm.h"
#include "lang/verify.h"
#include "lock_client.h"
#include "lock_client_cache.h"
#include "lock_protocol.h"
#include "lock_server.h"
#include "lock_server_cache.h"
#include "rpc.h"
#include "rpc/fifo.h"
#include "rpc/jsl_log.h"
#include "rpc/marshall.h"
#include "rpc/method_thread.h"
#include "rpc/rpc.h"
#include "rpc/slock.h"
#include "rpc/thr_pool.h"

using namespace std;

class rpcc;
class rpcs;

// Global names that solutions choose for themselves.
struct lock {};
struct job {};
struct slot {};
struct timeout {};
lock *own_lock;
job *own_job;
slot *own_slot;
timeout *own_timeout;

#if defined max || defined min
#error "a macro hides std::max or std::min"
#endif

void uses_names_that_it_never_included(pthread_cond_t *ready, pthread_mutex_t *mutex) {
    timeval now;
    gettimeofday(&now, NULL);
    timespec deadline = {time(NULL), 0};
    ScopedLock held(mutex);
    VERIFY(pthread_cond_timedwait(ready, mutex, &deadline) == ETIMEDOUT);
    assert(strlen(getenv("HOME")) > 0);
    ostringstream text;
    text << getpid() << htons(1) << inet_addr("127.0.0.1") << uint64_t(1) << max(1, 2) << true << 1L << "literal";
    cout << text.str() << list<int>().size() << static_max<1, 2>::value << endl;
    printf("%d\n", fifo<int>().size());
    jsl_log(JSL_DBG_4, "no arguments\n");
    jsl_log(JSL_DBG_1, "%d\n", RPC_HEADER_SZ);
}

struct attributes {
    unsigned int size;
};
inline marshall &operator<<(marshall &out, attributes value) { return out << value.size; }
inline unmarshall &operator>>(unmarshall &in, attributes &value) { return in >> value.size; }

struct mutable_only {
    long long stamp;
};
inline marshall &operator<<(marshall &out, mutable_only &value) { return out << value.stamp; }

// Operators that some editions of the lab lack, and that their users therefore add.
inline marshall &operator<<(marshall &out, bool value) { return out << static_cast<int>(value); }
inline marshall &operator<<(marshall &out, long long value) { return out << static_cast<unsigned long long>(value); }
inline marshall &operator<<(marshall &out, const char *value) { return out << string(value); }
inline unmarshall &operator>>(unmarshall &in, unsigned long &value) { return value = in.rawbyte(), in; }

// Templates of the user's win over ours too. Their result shows which was chosen.
template <class A, class B> int operator<<(marshall &, pair<A, B>) { return 0; }
template <class A, class B> int operator>>(unmarshall &, pair<A, B> &) { return 0; }
int uses_its_own_pairs(marshall &out, unmarshall &in, pair<int, string> both) { return (out << both) + (in >> both); }

// As some solutions write their operators.
struct vote {
    int term;
    bool granted;
};
inline marshall &operator<<(marshall &out, const vote &value) { return out = out << value.term; }
inline unmarshall &operator>>(unmarshall &in, vote &value) { return in = in >> value.term; }

void initialises_from_temporaries(sockaddr_in address) {
    rpcc client = rpcc(address);
    rpcs server = rpcs(0);
    ThrPool pool = ThrPool(1);
    lock_server locks = lock_server();
    lock_client plain = lock_client("7749");
    lock_client_cache caching = lock_client_cache("7749");
    map<int, fifo<int> > queues;
    queues[1] = fifo<int>();
}

struct base {
    int inherited(int, int &) { return 0; }
};

struct service : base {
    enum status { OK };
    enum procedure { FIRST = 0x6001 };
    int none(int &) { return OK; }
    int overloaded(const string, map<string, vector<attributes> > &) { return OK; }
    void overloaded() {}
    int by_reference(const string &, unsigned long, vector<bool> &) { return OK; }
    int seven(char, short, int, unsigned, unsigned long long, string, attributes, int &) { return OK; }
    void background() {}
    void background_with(int, string) {}
};

// As the replicated state machine does, with a table of handlers of its own.
struct replayed : handler {
    int fn(unmarshall &in, marshall &out) { return out << in.okdone(), rpc_const::unmarshal_args_failure; }
};

int serves_and_calls(sockaddr_in address) {
    service object;
    rpcs server(0);
    server.reg(service::FIRST, &object, &service::none);
    server.reg(2, &object, &service::overloaded);
    server.reg(3, &object, &service::by_reference);
    server.reg(4, &object, &service::seven);
    server.reg(5, &object, &service::inherited);
    lock_server locks;
    server.reg(lock_protocol::acquire, &locks, &lock_server::acquire);
    method_thread(&object, true, &service::background);
    ThrPool(1).addObjJob(&object, &service::background_with, 1, string());

    rpcc client(address);
    int result;
    unmarshall converted = string();
    client.call(service::FIRST, result);
    client.call(2, service::OK, vector<mutable_only>(), sizeof result, result, rpcc::to_min);
    client.call(4, 'c', short(1), 2, 3u, 4ull, "literal", attributes(), result, rpcc::to(1));
    return client.bind(rpcc::to_max) + converted.ok();
}
