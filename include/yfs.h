/*
 yfs: a lock service and at-most-once RPC. Generated from src/ffi by `make header`; do not edit.

 These rules hold for every function, unless its comment says otherwise.

 Status     An `int` result is YFS_OK or another YFS_ status, and yfs_last_error() then says more.
            Outputs are written only on success. A NULL argument gives YFS_INVALID, except that
            NULL with a length of 0 is an empty array, and that *_free(NULL) does nothing.
 Ownership  Arguments are borrowed until the function returns. You free what *_new gives you.
 Threads    Any number of threads may use a client or a server at once. It may be freed while
            others are blocked in it, which wakes them, and from its own callbacks; but no call
            may begin after that. A marshall or an unmarshall is for one thread at a time.
 Blocking   A function waits for the network or for other threads only if it says "Blocks".
            Signals do not cut a wait short, and pthread_cancel takes effect after the return.
 Callbacks  They run on the library's threads, and must return: no exception, longjmp or
            pthread_exit. Each comes with `user` and an optional `destroy`. destroy(user) runs
            once, on any thread, when the callback can run no more, even if setting it failed.
 Fork       In a child, the parent's clients and servers give YFS_FORKED, and freeing them does
            nothing. New ones work.
 */

#ifndef YFS_H
#define YFS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/*
 Success.
 */
#define YFS_OK 0

/*
 The lock was not obtained.
 */
#define YFS_RETRY 1

/*
 A classic lock server reported an RPC error.
 */
#define YFS_RPCERR 2

/*
 There is no such thing.
 */
#define YFS_NOENT 3

/*
 The lock is not held by this client.
 */
#define YFS_IOERR 4

/*
 No reply in time. The call may have run, once.
 */
#define YFS_TIMEOUT -1

/*
 The bytes do not hold the values asked for; from a call, the server refused its arguments.
 */
#define YFS_BAD_ARGUMENTS -2

/*
 The reply does not fit the expected result.
 */
#define YFS_BAD_REPLY -3

/*
 The server no longer has the reply. The call may have run, once.
 */
#define YFS_FORGOTTEN -4

/*
 The server has restarted. The call may have run, once.
 */
#define YFS_SERVER_RESTARTED -5

/*
 The client is not bound, or is bound already.
 */
#define YFS_BIND -6

/*
 Another thread cancelled the wait, or freed the handle.
 */
#define YFS_CANCELLED -7

/*
 The server could not be reached. The call did not run.
 */
#define YFS_UNREACHABLE -8

/*
 An argument, an address or an option is wrong.
 */
#define YFS_INVALID -9

/*
 The server has no such procedure. The call did not run.
 */
#define YFS_NO_PROCEDURE -10

/*
 A limit was reached.
 */
#define YFS_LIMIT -11

/*
 The operating system refused: a busy port, say, or no descriptors left.
 */
#define YFS_SYSTEM -12

/*
 The handler ran and failed.
 */
#define YFS_HANDLER -13

/*
 The lock was lost: its lease ran out, it was broken, or the server restarted without its state.
 */
#define YFS_LOST -14

/*
 The server does not support this.
 */
#define YFS_UNSUPPORTED -15

/*
 The handle belongs to the parent process.
 */
#define YFS_FORKED -16

/*
 A bug in yfs. Free the handle.
 */
#define YFS_INTERNAL -17

/*
 Permission denied.
 */
#define YFS_DENIED -18

/*
 The state store cannot be used.
 */
#define YFS_STORE -19

/*
 The server is not the active one.
 */
#define YFS_STANDBY -20

/*
 The MapReduce job failed.
 */
#define YFS_JOB_FAILED -21

/*
 With the option `deadlock=fail`: the wait was part of a cycle. Release what you hold, and start again.
 */
#define YFS_DEADLOCK -22

/*
 Another holder is upgrading already, or the lock is in use with another number of slots.
 */
#define YFS_CONFLICT -23

/*
 As a time in milliseconds: no limit.
 */
#define YFS_FOREVER 4294967295

/*
 Levels of logging; each includes those before it.
 */
#define YFS_LOG_OFF 0

#define YFS_LOG_ERROR 1

#define YFS_LOG_WARN 2

#define YFS_LOG_INFO 3

#define YFS_LOG_DEBUG 4

/*
 A lock's mode: one holder alone, or any number that are all shared.
 */
#define YFS_EXCLUSIVE 0

#define YFS_SHARED 1

/*
 The most slots that a lock has, and the longest value.
 */
#define YFS_MAX_SLOTS 1024

#define YFS_MAX_VALUE 1024

/*
 Why a lock was lost: an operator broke it, the server no longer has the client's session, or the
 client could not renew its lease. More causes may be added.
 */
#define YFS_LOSS_BROKEN 1

#define YFS_LOSS_FORGOTTEN 2

#define YFS_LOSS_NOT_RENEWED 3

/*
 Flags of lock_client_status: the name is a prefix; only locks that have waiters.
 */
#define YFS_STATUS_PREFIX 1

#define YFS_STATUS_CONTENDED 2

/*
 A row's state: a holder; one that may be keeping the lock unused; one that has been told of a
 break; a waiter; and a client that a recovering server waits for, which may hold any lock.
 */
#define YFS_HELD 0

#define YFS_CACHED 1

#define YFS_BREAKING 2

#define YFS_WAITING 3

#define YFS_AWAITED 4

/*
 The state of what is left of a minimum hold, after its holder has let go.
 */
#define YFS_MINIMUM_HOLD 5

/*
 A call that is owed its reply.
 */
typedef struct yfs_call yfs_call;

/*
 A client of a lock server. The client holds the locks, not a thread: any thread may release, and
 a second acquire through the same client waits like anyone else's.
 */
typedef struct yfs_lock_client yfs_lock_client;

/*
 A lock server inside this process. It serves from its own threads.
 */
typedef struct yfs_lock_server yfs_lock_server;

/*
 Arguments or a result being written, in the lab's encoding; at most 10 MiB. The first failure
 sticks, and fails whatever is given the marshall, so single writes need no check.
 */
typedef struct yfs_marshall yfs_marshall;

/*
 A client of one RPC server. A call runs at most once, however often the connection breaks.
 */
typedef struct yfs_rpcc yfs_rpcc;

/*
 An RPC server. It serves from its own threads.
 */
typedef struct yfs_rpcs yfs_rpcs;

/*
 A listing of locks that is under way. It is for one thread at a time.
 */
typedef struct yfs_status yfs_status;

/*
 Arguments or a result being read. Missing bytes give YFS_BAD_ARGUMENTS, or YFS_BAD_REPLY in the result of a
 call, since that did run. The first failure sticks, so it is enough to check unmarshall_done before you use the values.
 */
typedef struct yfs_unmarshall yfs_unmarshall;

/*
 What a program has seen of one lock's leader. It never goes back to an older one. It is for one
 thread and one wait at a time, and may be freed at any time outside a call.
 */
typedef struct yfs_watch yfs_watch;

/*
 Gets one message, without a final newline and borrowed until it returns. Runs on any thread,
 perhaps several at once. It must be quick, and must not call into yfs.
 */
typedef void (*yfs_log_fn)(void *user, int level, const char *message);

/*
 Frees a callback's `user`. May be NULL.
 */
typedef void (*yfs_destroy_fn)(void *user);

/*
 A lock to take. Its name is any 1 to 1,024 bytes, and needs no final NUL.
 */
typedef struct {
  const char *name;
  size_t length;
  int mode;
} yfs_lock;

/*
 How a request ended: what lock_client_acquire_all would have given.
 */
typedef struct {
  uint64_t request;
  /*
   0 unless the status is YFS_OK.
   */
  uint64_t token;
  int status;
} yfs_finished;

/*
 Locks to take, and on what terms. Zero it, and then set `size` and what you need.
 */
typedef struct {
  /*
   sizeof(yfs_request).
   */
  size_t size;
  const yfs_lock *locks;
  size_t count;
  /*
   NULL, or for each lock the number of its slots; 0 for none. With slots its mode is YFS_EXCLUSIVE.
   */
  const uint32_t *slots;
  /*
   For each lock with slots, how many to take. NULL takes one.
   */
  const uint32_t *take;
  /*
   Attached to each hold, for lock_client_leader.
   */
  const char *value;
  size_t value_length;
  /*
   The locks stay taken this long from the grant, even after a release or the holder's death.
   */
  uint64_t at_least_ms;
  /*
   The server breaks the locks this long after the grant; 0 for never.
   */
  uint64_t at_most_ms;
} yfs_request;

/*
 Hears that a held or cached lock is lost, and should stop the work that it protects. Runs on a
 library thread, perhaps several at once. In a process that is running, it has a fifth of the
 lease before anyone else can be granted the lock; a lock that an operator broke passes on when it returns.
 `name` has no final NUL, and is borrowed until it returns. It may call the client.
 */
typedef void (*yfs_loss_fn)(void *user, const char *name, size_t length, uint64_t token);

/*
 Runs before a cached lock goes back to the server, which waits for it. Runs on a library thread,
 or inside the release or free that gives the lock up.
 The arguments are as for yfs_loss_fn: fence the flush with `token`, which lock_client_check accepts
 until it returns. It may block and call the client, but not to acquire that lock.
 */
typedef void (*yfs_return_fn)(void *user, const char *name, size_t length, uint64_t token);

/*
 Bytes that are lent. They have no final NUL.
 */
typedef struct {
  const char *bytes;
  size_t length;
} yfs_bytes;

/*
 A holder or a waiter. Set `size` to sizeof(yfs_status_row) first.
 */
typedef struct {
  size_t size;
  /*
   The lock's name; empty for YFS_AWAITED.
   */
  yfs_bytes lock;
  /*
   All the lock's holders and waiters, of which the first 1,000 each have a row. For
   YFS_AWAITED, `holder_count` is the number of such clients.
   */
  uint64_t holder_count;
  uint64_t waiter_count;
  int state;
  int mode;
  /*
   0 unless it holds the lock.
   */
  uint64_t token;
  /*
   How long it has held or waited.
   */
  uint64_t age_ms;
  /*
   For lock_client_evict. It is 0 in the one row for the awaited clients that may not be shown.
   */
  uint64_t client;
  /*
   Its IP address, or "unix"; then what it says of itself.
   */
  yfs_bytes address;
  yfs_bytes host;
  yfs_bytes label;
  uint32_t pid;
  /*
   If not, only a release or a break frees its locks.
   */
  bool has_lease;
  /*
   It waits to turn its shared hold into an exclusive one.
   */
  bool upgrading;
  /*
   It holds or wants `take` of the lock's slots; both are 0 for a plain lock. `slots` lends a
   holder's, and is otherwise NULL.
   */
  uint32_t slot_count;
  uint32_t take;
  const uint32_t *slots;
  yfs_bytes value;
  uint64_t minimum_left_ms;
} yfs_status_row;

/*
 The figures of the daemon's /metrics. Set `size` to sizeof(yfs_metrics) first.
 */
typedef struct {
  size_t size;
  /*
   Counted since the server started.
   */
  uint64_t grants;
  uint64_t waits;
  uint64_t expiries;
  uint64_t breaks;
  uint64_t duplicates;
  uint64_t upgrades;
  uint64_t downgrades;
  uint64_t deadlocks;
  /*
   As they are now.
   */
  uint64_t connections;
  uint64_t sessions;
  uint64_t held_locks;
  uint64_t waiters;
  uint64_t held_slots;
  uint64_t minimum_holds;
  uint64_t watchers;
  /*
   The acquires that queued and were then granted, how long they waited in all, and how many of
   them waited at most 100 us, 1 ms, and so on by tens to 100 s.
   */
  uint64_t wait_time_count;
  uint64_t wait_time_total_us;
  uint64_t wait_time_buckets[7];
  /*
   When its certificate expires, in seconds since 1970; 0 without TLS.
   */
  uint64_t certificate_expires;
  /*
   It is not a standby, so clients belong here.
   */
  bool active;
  bool recovering;
  bool store_failing;
} yfs_metrics;

/*
 Serves a call. Runs on a pool thread, perhaps several at once, and may block and make calls.
 `args` and `result` are borrowed until it returns. It returns the caller's status, zero or above.
 After `args` has failed it may return YFS_BAD_ARGUMENTS, which says that the call did not run. The
 caller sees every other negative status, -ENOENT included, as YFS_HANDLER; marshall_fail adds a text.
 */
typedef int (*yfs_handler_fn)(void *user, yfs_unmarshall *args, yfs_marshall *result);

/*
 Like yfs_handler_fn, but it owns `call`, and gives that to rpcs_reply or rpcs_fail exactly once:
 before it returns or later, from any thread. `args` is still borrowed only until it returns.
 */
typedef void (*yfs_deferred_handler_fn)(void *user, yfs_unmarshall *args, yfs_call *call);

/*
 The figures of one procedure, since it was first registered. A copy of a request is not counted.
 Set `size` to sizeof(yfs_procedure_metrics) first.
 */
typedef struct {
  size_t size;
  /*
   Those that arrived; that the handler failed, or whose arguments did not fit; that did not run because
   the server was overloaded, short of threads or stopping; and that did not because their callers gave up.
   */
  uint64_t calls;
  uint64_t errors;
  uint64_t refusals;
  uint64_t abandoned;
  /*
   As they are now: waiting for a thread, and started but not answered.
   */
  uint64_t queued;
  uint64_t running;
  /*
   The calls that the handler answered, how long they took in all from their arrival, and how many
   of them took at most 100 us, 1 ms, and so on by tens to 100 s.
   */
  uint64_t time_count;
  uint64_t time_total_us;
  uint64_t time_buckets[7];
} yfs_procedure_metrics;

/*
 How far a MapReduce job has come. Later versions may add fields at the end.
 */
typedef struct {
  uint64_t maps;
  uint64_t reduces;
  /*
   Tasks, reused ones included.
   */
  uint64_t finished;
  uint64_t reused;
  uint64_t retries;
  uint64_t map_records;
  uint64_t output_records;
} yfs_mr_progress;

/*
 Runs on the thread that called yfs_mr_run, many times a second, and must be quick. `progress` is
 borrowed until it returns. Returning false cancels the job. After a success it is called once
 more, with the totals, and its result is ignored. May be NULL.
 */
typedef bool (*yfs_mr_progress_fn)(void *user, const yfs_mr_progress *progress);

/*
 Who made a call. Its texts are lent for the call's life. Set `size` to sizeof(yfs_peer) first.
 */
typedef struct {
  size_t size;
  /*
   IP:PORT, or "unix".
   */
  const char *address;
  /*
   Under TLS, the name in its certificate; else NULL.
   */
  const char *name;
  /*
   On a Unix socket, the user and the process that connected; else -1.
   */
  int64_t uid;
  int64_t pid;
} yfs_peer;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/*
 The library's version, such as "0.2.0". The string is static.
 */
const char *yfs_version(void);

/*
 What a status means. The string is static, and never NULL.
 */
const char *yfs_strerror(int status);

/*
 The cause of this thread's latest failure, in UTF-8; empty if there was none. Success does not
 clear it. The string belongs to the thread, and its next failure overwrites it.
 */
const char *yfs_last_error(void);

/*
 Sends messages up to `level` to the callback, or to standard error if that is NULL. This holds
 for the whole process, and overrides the variable YFS_LOG (error, warn, info or debug).
 */
int yfs_set_log(int level, yfs_log_fn callback, void *user, yfs_destroy_fn destroy);

/*
 Connects to a lock server. The address is as for rpcc_new, or several with commas between, and
 then options, as in "a:7749,b:7749?lease=2s&cache=on". Blocks until it is connected, or for the
 time in the option `timeout`.
 */
int lock_client_new(const char *address, yfs_lock_client **out);

/*
 Releases the client's locks, ends its waits with YFS_CANCELLED, and frees it. Blocks briefly to
 tell the server, and for a callback that is running on another thread.
 */
void lock_client_free(yfs_lock_client *client);

/*
 Takes a lock, exclusively. Blocks as long as it takes. Lock id 42 is the lock named "42".
 */
int lock_client_acquire(yfs_lock_client *client, uint64_t lid);

/*
 Blocks up to `ms` for a lock; 0 only tries. YFS_RETRY means that it was not obtained.
 */
int lock_client_acquire_timeout(yfs_lock_client *client, uint64_t lid, uint32_t ms);

/*
 Releases a lock. YFS_IOERR if the client does not hold it, and YFS_LOST if it was lost while
 held. Blocks for the server's answer, unless the lock stays cached or the client has release=async.
 */
int lock_client_release(yfs_lock_client *client, uint64_t lid);

/*
 Gives a lock's fencing token. YFS_OK only while the lock is held; it sends no message.
 */
int lock_client_token(yfs_lock_client *client, uint64_t lid, uint64_t *token);

/*
 Gives the number of grants that the server has made, of any lock. Only a classic server may
 look at `lid`. Blocks for the server's answer.
 */
int lock_client_stat(yfs_lock_client *client, uint64_t lid, uint64_t *grants);

/*
 Takes all of the locks or none; their order does not matter. Blocks up to `ms`, where 0 only
 tries and YFS_FOREVER has no limit. YFS_RETRY means that they were not obtained.
 `token`, which may be NULL, gets the fencing token of this grant.
 */
int lock_client_acquire_all(yfs_lock_client *client,
                            const yfs_lock *locks,
                            size_t count,
                            uint32_t ms,
                            uint64_t *token);

/*
 Releases locks, as lock_client_release does. A `token` says which grant is meant; with 0 it is
 the calling thread's own, if that has one. The modes need not be those of the acquire.
 */
int lock_client_release_all(yfs_lock_client *client, const yfs_lock *locks, size_t count, uint64_t token);

/*
 lock_client_release_all, for a guard object that has shown its token to nobody and never will.
 The next acquire on one host may then get the same token, and so is not held to the tokens' pace.
 */
int lock_client_release_unread(yfs_lock_client *client, const yfs_lock *locks, size_t count, uint64_t token);

/*
 lock_client_token for a named lock. `grant` is the token of the grant that is meant, or 0 as for
 lock_client_release_all. `token` may be NULL.
 */
int lock_client_check(yfs_lock_client *client,
                      const char *name,
                      size_t length,
                      uint64_t grant,
                      uint64_t *token);

/*
 Ends every wait of this client for the lock with YFS_CANCELLED, except one that is granted
 first. YFS_NOENT if nothing waits for it.
 */
int lock_client_cancel(yfs_lock_client *client, const char *name, size_t length);

/*
 Starts lock_client_acquire_all without blocking. On YFS_OK, lock_client_next will report the
 end of `*request` exactly once.
 */
int lock_client_start(yfs_lock_client *client,
                      const yfs_lock *locks,
                      size_t count,
                      uint32_t ms,
                      uint64_t *request);

/*
 Gives a descriptor that polls readable while lock_client_next has something. It belongs to the
 client: do not read or close it.
 */
int lock_client_fd(yfs_lock_client *client, int *fd);

/*
 Takes the next request that has ended, or gives YFS_NOENT. If that request failed,
 yfs_last_error() says why.
 */
int lock_client_next(yfs_lock_client *client, yfs_finished *finished);

/*
 Ends a request with YFS_CANCELLED, unless it is granted first: lock_client_next says which.
 YFS_NOENT if it has ended already.
 */
int lock_client_cancel_request(yfs_lock_client *client, uint64_t request);

/*
 lock_client_acquire_all, on terms. Blocks up to `ms`. YFS_CONFLICT if a lock is in use with another
 number of slots. `token` may be NULL.
 */
int lock_client_request(yfs_lock_client *client, const yfs_request *request, uint32_t ms, uint64_t *token);

/*
 Starts lock_client_request without blocking, as lock_client_start does.
 */
int lock_client_start_request(yfs_lock_client *client,
                              const yfs_request *request,
                              uint32_t ms,
                              uint64_t *started);

/*
 Releases a grant under which nothing was done, such as one that crossed a cancel. That ends its
 minimum hold too.
 */
int lock_client_decline(yfs_lock_client *client, const yfs_lock *locks, size_t count, uint64_t token);

/*
 Gives a grant's slots of one lock, in rising order from 0. YFS_LIMIT if `slots` is too short.
 */
int lock_client_slots(yfs_lock_client *client,
                      const char *name,
                      size_t length,
                      uint64_t token,
                      uint32_t *slots,
                      size_t capacity,
                      size_t *count);

/*
 Changes a hold's value. Blocks for the server's answer.
 */
int lock_client_set_value(yfs_lock_client *client,
                          const char *name,
                          size_t length,
                          uint64_t token,
                          const char *value,
                          size_t value_length);

/*
 Gives the number of acquires in a lock's queue. Blocks for the server's answer.
 */
int lock_client_waiter_count(yfs_lock_client *client, const char *name, size_t length, uint64_t *count);

/*
 Turns an exclusive hold into a shared one, with the same token and no writer in between. With
 `cache=on` it first runs the return callback. Blocks for the server's answer, but the hold is shared
 even if none comes.
 */
int lock_client_downgrade(yfs_lock_client *client, const char *name, size_t length, uint64_t token);

/*
 Turns a shared hold into an exclusive one, ahead of all waiters; `*upgraded` then replaces `token`.
 Blocks up to `ms`, and past that for a silent server while the lease lasts. A failure leaves the hold
 as it was. YFS_CONFLICT means that another holder is upgrading, and waits for this one to release.
 */
int lock_client_upgrade(yfs_lock_client *client,
                        const char *name,
                        size_t length,
                        uint64_t token,
                        uint32_t ms,
                        uint64_t *upgraded);

/*
 Starts lock_client_upgrade without blocking, as lock_client_start does.
 */
int lock_client_start_upgrade(yfs_lock_client *client,
                              const char *name,
                              size_t length,
                              uint64_t token,
                              uint32_t ms,
                              uint64_t *request);

/*
 Gives the token and value of a lock's oldest holder, or YFS_NOENT. The value has no final NUL;
 YFS_LIMIT if it does not fit. `token` may be NULL. Blocks for the server's answer, and while it recovers.
 */
int lock_client_leader(yfs_lock_client *client,
                       const char *name,
                       size_t length,
                       uint64_t *token,
                       char *value,
                       size_t capacity,
                       size_t *value_length);

/*
 Makes a watch that has seen nothing, so that its first wait gives the present state.
 */
int yfs_watch_new(const char *name, size_t length, yfs_watch **out);

void yfs_watch_free(yfs_watch *watch);

/*
 Blocks up to `ms`, and through any outage, until the leader or its value is not what the watch has
 seen; yfs_watch_leader then gives it. YFS_RETRY means that there was no news.
 */
int lock_client_watch(yfs_lock_client *client, yfs_watch *watch, uint32_t ms);

/*
 Starts lock_client_watch without blocking, as lock_client_start does. The token at its end is the
 leader's, or 0 for none. Call yfs_watch_leader before the next wait, or that brings the same news.
 */
int lock_client_start_watch(yfs_lock_client *client, yfs_watch *watch, uint32_t ms, uint64_t *request);

/*
 Gives what the last wait brought, as lock_client_leader would, without blocking.
 */
int yfs_watch_leader(yfs_watch *watch, uint64_t *token, char *value, size_t capacity, size_t *value_length);

/*
 Sets the callback for lost locks, in place of any earlier one.
 It reserves a thread for it, or gives YFS_SYSTEM.
 */
int lock_client_on_loss(yfs_lock_client *client, yfs_loss_fn callback, void *user, yfs_destroy_fn destroy);

/*
 Says why a grant was lost, given the name and token that the loss callback got. It sends no message.
 `cause` gets a YFS_LOSS_* value. `text` gets the reason in words, with a final NUL, cut to fit in
 `capacity` bytes. Either may be NULL. YFS_NOENT if no reason is known.
 */
int lock_client_loss_reason(yfs_lock_client *client,
                            const char *name,
                            size_t length,
                            uint64_t token,
                            int *cause,
                            char *text,
                            size_t capacity);

/*
 Sets the callback for locks that leave the cache (cache=on), in place of any earlier one.
 It reserves a thread for it, or gives YFS_SYSTEM.
 */
int lock_client_on_return(yfs_lock_client *client,
                          yfs_return_fn callback,
                          void *user,
                          yfs_destroy_fn destroy);

/*
 Begins to list the holders and waiters of one lock, or with a `length` of 0, of all that the
 client may see. `flags` are YFS_STATUS_ flags, or 0. Blocks for the first page.
 */
int lock_client_status(yfs_lock_client *client,
                       const char *name,
                       size_t length,
                       uint32_t flags,
                       yfs_status **out);

/*
 Gives the next row, or YFS_NOENT at the end. Awaited clients come first; then the locks in the
 order of their names, each with its holders and then its queue. The row's bytes are lent until
 the next call. Blocks to fetch a page now and then, so the listing is not of one moment.
 */
int yfs_status_next(yfs_status *status, yfs_status_row *row);

/*
 It and its client may be freed in either order.
 */
void yfs_status_free(yfs_status *status);

/*
 Takes a lock from its holders, or gives YFS_NOENT if it has none. Blocks until those with a lease
 have let go or run out. With `force` it evicts them instead, as `yfs break --force` does.
 */
int lock_client_break(yfs_lock_client *client, const char *name, size_t length, bool force);

/*
 Ends the session of a row's `client`, or gives YFS_NOENT if it has none. Blocks until its locks
 have passed on. It must be dead: one that lives may believe in them until its lease runs out.
 */
int lock_client_evict(yfs_lock_client *client, uint64_t evicted);

/*
 Listens at once. The address is as for rpcs_new. Locks survive a restart, for which it keeps state:
 in PATH.state for unix:PATH, under ~/.local/state/yfs for a fixed port, and none for port 0. The option
 state=DIR, as in "7749?state=/var/lib/locks", names another folder, and no_state=on keeps nothing.
 Blocks to open the folder, and gives YFS_STORE if that cannot be written or is in use.
 */
int lock_server_new(const char *address, yfs_lock_server **out);

/*
 Serves locks on your own RPC server, which takes one lock server in its life. `options` is like
 "state=DIR", or NULL. The two may be freed in either order. Keeps state, and blocks, as lock_server_new does.
 It takes over the procedures 0x7001 to 0x7005 and 0x7100 to 0x71ff.
 */
int lock_server_attach(yfs_rpcs *server, const char *options, yfs_lock_server **out);

/*
 Stops the server and frees it. Blocks until its threads have ended.
 */
void lock_server_free(yfs_lock_server *server);

/*
 The TCP port; 0 for a Unix socket, and for NULL.
 */
uint16_t lock_server_port(const yfs_lock_server *server);

/*
 Where it listens, in the form that lock_client_new takes; lent for the server's life. NULL for NULL.
 */
const char *lock_server_address(const yfs_lock_server *server);

/*
 Reads the access file and the TLS files again, as SIGHUP makes the daemon do; after a failure all
 the old ones stay in force. Blocks to read them, so do not call it from a signal handler.
 */
int lock_server_reload(const yfs_lock_server *server);

/*
 Blocks for the thread that serves locks, so success also shows that the server is healthy.
 */
int lock_server_metrics(const yfs_lock_server *server, yfs_metrics *metrics);

/*
 Makes an empty marshall. Never NULL.
 */
yfs_marshall *marshall_new(void);

void marshall_free(yfs_marshall *marshall);

/*
 Empties it and forgets its failure, keeping its memory for the next message.
 */
void marshall_clear(yfs_marshall *marshall);

/*
 Exchanges what two marshalls hold, with no copy. It does nothing if either is NULL.
 */
void marshall_swap(yfs_marshall *one, yfs_marshall *other);

/*
 These append a big-endian number. A vector or a map is a u32 count and then its elements.
 */
int marshall_bool(yfs_marshall *marshall, bool value);

int marshall_u8(yfs_marshall *marshall, uint8_t value);

int marshall_u16(yfs_marshall *marshall, uint16_t value);

int marshall_u32(yfs_marshall *marshall, uint32_t value);

int marshall_i32(yfs_marshall *marshall, int32_t value);

int marshall_u64(yfs_marshall *marshall, uint64_t value);

int marshall_i64(yfs_marshall *marshall, int64_t value);

/*
 Appends a string: its length, then its bytes, which may include NUL.
 */
int marshall_string(yfs_marshall *marshall, const char *bytes, size_t length);

/*
 Appends bytes that are marshalled already, with no length before them.
 */
int marshall_raw(yfs_marshall *marshall, const void *bytes, size_t length);

/*
 Lends what has been written, until the marshall next changes. Do not append it to itself.
 */
int marshall_data(const yfs_marshall *marshall, const char **bytes, size_t *length);

/*
 Makes it fail, and gives YFS_HANDLER. If it is a handler's result, the caller gets that status, and
 finds `message` in its yfs_last_error(): `return marshall_fail(result, "no such key");`
 */
int marshall_fail(yfs_marshall *marshall, const char *message);

/*
 Makes an unmarshall over a copy of the bytes.
 */
int unmarshall_new(const void *bytes, size_t length, yfs_unmarshall **out);

void unmarshall_free(yfs_unmarshall *unmarshall);

/*
 Exchanges what two unmarshalls hold, with no copy. In this way a handler can keep its arguments after it
 has returned. Bytes that were lent go with the rest. It does nothing if either is NULL.
 */
void unmarshall_swap(yfs_unmarshall *one, yfs_unmarshall *other);

/*
 These read a big-endian number.
 */
int unmarshall_bool(yfs_unmarshall *unmarshall, bool *value);

int unmarshall_u8(yfs_unmarshall *unmarshall, uint8_t *value);

int unmarshall_u16(yfs_unmarshall *unmarshall, uint16_t *value);

int unmarshall_u32(yfs_unmarshall *unmarshall, uint32_t *value);

int unmarshall_i32(yfs_unmarshall *unmarshall, int32_t *value);

int unmarshall_u64(yfs_unmarshall *unmarshall, uint64_t *value);

int unmarshall_i64(yfs_unmarshall *unmarshall, int64_t *value);

/*
 Reads the count before a vector or a map, and refuses one that the bytes left cannot hold.
 */
int unmarshall_count(yfs_unmarshall *unmarshall, size_t *count);

/*
 Reads a string. Its bytes have no final NUL, and are lent for the unmarshall's life.
 */
int unmarshall_string(yfs_unmarshall *unmarshall, const char **bytes, size_t *length);

/*
 Reads the next `length` bytes as they are. They are lent for the unmarshall's life.
 */
int unmarshall_raw(yfs_unmarshall *unmarshall, size_t length, const char **bytes);

/*
 How many bytes are unread; 0 for NULL.
 */
size_t unmarshall_remaining(const yfs_unmarshall *unmarshall);

/*
 YFS_OK if every read has succeeded and no byte is left. Bytes left count as a failure.
 */
int unmarshall_done(yfs_unmarshall *unmarshall);

/*
 Makes it fail as a read would, and gives YFS_BAD_ARGUMENTS. A handler that has done nothing yet
 returns that, to tell its caller this message and that the call did not run.
 */
int unmarshall_fail(yfs_unmarshall *unmarshall, const char *message);

/*
 Makes a client without contacting the server. The address is PORT (on loopback), HOST:PORT,
 [IPV6]:PORT or unix:PATH, and then options, as in "7749?retransmit=off&poll=off", shm=off, or those for TLS.
 With retransmit=off a call is sent only once. With rebind=on the client goes on with a restarted
 server: only calls that may have reached the old one get YFS_SERVER_RESTARTED. It does not block:
 a host name that does not resolve makes rpcc_bind return YFS_UNREACHABLE.
 */
int rpcc_new(const char *address, yfs_rpcc **out);

/*
 Cancels the calls in progress, blocks until their threads have left, and frees the client, with its
 descriptor and the results that were not collected.
 */
void rpcc_free(yfs_rpcc *client);

/*
 Ties the client to the server now at its address; do it once, before any call. Blocks up to
 `ms`, also for a server that starts late. A failed bind may be tried again.
 */
int rpcc_bind(yfs_rpcc *client, uint32_t ms);

/*
 Calls a procedure. Blocks up to `ms`. The handler can ask how long is left, but a timeout does
 not stop it.

 Returns the handler's status, zero or above, and then you own `*result`. A negative status is
 the library's. `args` may be NULL for none, and `result` NULL to discard it.
 */
int rpcc_call(yfs_rpcc *client,
              uint32_t procedure,
              const yfs_marshall *args,
              yfs_unmarshall **result,
              uint32_t ms);

/*
 Starts rpcc_call without blocking. `args` is copied. On YFS_OK, rpcc_next will report the end of
 `*call` exactly once; otherwise the call did not run.

 Calls that are started together share a write. One thread of the client's own, which begins with the
 first, keeps them going: you need only wait for rpcc_fd.
 */
int rpcc_start(yfs_rpcc *client, uint32_t procedure, const yfs_marshall *args, uint32_t ms, uint64_t *call);

/*
 Gives a descriptor that polls readable when rpcc_next has something to do: then call that until it
 gives YFS_NOENT. It belongs to the client: do not read or close it.
 */
int rpcc_fd(yfs_rpcc *client, int *fd);

/*
 Takes the next started call that has ended, or gives YFS_NOENT. It does not block.

 `*status` is what rpcc_call would have returned. If it is zero or above you own `*result`; otherwise that
 is NULL, and yfs_last_error() says why. `result` may be NULL to discard it.
 */
int rpcc_next(yfs_rpcc *client, uint64_t *call, int *status, yfs_unmarshall **result);

/*
 Ends a started call, which rpcc_next then reports as YFS_CANCELLED. It may have run, once, but a server
 that still has it queued does not start it. YFS_NOENT if it has ended already. It does not block.
 */
int rpcc_cancel_call(yfs_rpcc *client, uint64_t call);

/*
 The client's random number, which a classic server sees as its clt_nonce until a rebind; 0 with
 retransmit=off, and for NULL.
 */
uint32_t rpcc_id(const yfs_rpcc *client);

/*
 Whether RPC_LOSSY was on when the client was made; false for NULL.
 */
bool rpcc_islossy(const yfs_rpcc *client);

/*
 Ends the calls in progress, started ones too, with YFS_CANCELLED; each may have run, once. Later
 calls work as usual.
 */
int rpcc_cancel(yfs_rpcc *client);

/*
 While unreachable the client sends nothing, and its calls time out. For testing partitions.
 */
int rpcc_set_reachable(yfs_rpcc *client, bool reachable);

/*
 Listens at once. The address is as for rpcc_new: a bare port means loopback, 0.0.0.0:PORT every
 interface, and port 0 a free one. Blocks to look up a host name. Options:
   handlers=N       at most N handlers run at once. Other calls queue, and one that could not finish
                    in time gets YFS_LIMIT, and did not run. By default each call has a thread.
   stack=SIZE       each handler's stack, such as 256KiB. The default is that of the process's threads.
   print_errors=on  prints to stderr, once for each procedure, that it was called wrongly.
   count=N          prints each procedure's count after every N calls, as the lab's RPC_COUNT does.
   poll=off, shm=off, socket_mode=OCTAL, and those for TLS.
 */
int rpcs_new(const char *address, yfs_rpcs **out);

/*
 Refuses new and queued calls, sends the replies of the running handlers, and frees the port for reuse at
 once. Blocks up to `ms` for those handlers; YFS_TIMEOUT means that it has stopped while some
 still run. A handler may stop its own server.
 */
int rpcs_stop(yfs_rpcs *server, uint32_t ms);

/*
 Frees the server. Unless rpcs_stop has been called, it first blocks in rpcs_stop(YFS_FOREVER).
 */
void rpcs_free(yfs_rpcs *server);

/*
 The TCP port; 0 for a Unix socket, and for NULL.
 */
uint16_t rpcs_port(const yfs_rpcs *server);

/*
 Where it listens, in the form that rpcc_new takes; lent for the server's life. NULL for NULL.
 */
const char *rpcs_address(const yfs_rpcs *server);

/*
 Sets a procedure's handler, in place of any earlier one. Procedure 1 and those from 0xffffff00
 up are reserved.
 */
int rpcs_reg(yfs_rpcs *server,
             uint32_t procedure,
             yfs_handler_fn handler,
             void *user,
             yfs_destroy_fn destroy);

/*
 Like rpcs_reg, for a handler that never blocks: it runs on the network thread. That saves two switches
 between threads, but the server does nothing else meanwhile, so it suits work of a few microseconds.
 */
int rpcs_reg_inline(yfs_rpcs *server,
                    uint32_t procedure,
                    yfs_handler_fn handler,
                    void *user,
                    yfs_destroy_fn destroy);

/*
 Like rpcs_reg, for a handler that may reply after it has returned.
 */
int rpcs_reg_deferred(yfs_rpcs *server,
                      uint32_t procedure,
                      yfs_deferred_handler_fn handler,
                      void *user,
                      yfs_destroy_fn destroy);

/*
 Removes a procedure's handler, or gives YFS_NOENT. Calls that have arrived run on.
 */
int rpcs_unreg(yfs_rpcs *server, uint32_t procedure);

/*
 While unreachable the server discards requests. For testing partitions.
 */
int rpcs_set_reachable(yfs_rpcs *server, bool reachable);

/*
 Reads the server's TLS files again, if it has any; after a failure the old ones stay in force.
 Blocks to read them.
 */
int rpcs_reload(yfs_rpcs *server);

/*
 Reads a procedure's figures, or gives YFS_NOENT if it is not registered. It never blocks.
 */
int rpcs_metrics(yfs_rpcs *server, uint32_t procedure, yfs_procedure_metrics *metrics);

/*
 Gives every procedure's figures in Prometheus's text format, for you to serve or to write to a file, with the
 number of calls to procedures that are not registered. Give `*text` to free(3). It never blocks.
 */
int rpcs_metrics_text(yfs_rpcs *server, char **text);

/*
 Runs a MapReduce job as `yfs mr run` does, and blocks until it ends. `settings` are that command's
 flags, but for --quiet, without their dashes: "app=wc.so", "output=out", "workers=4", "overwrite".
 Workers are child processes of the `yfs` on the PATH, or of the one that "yfs=PATH" names. A plugin is
 also loaded into this process, but not called. A job that starts and fails gives YFS_JOB_FAILED.
 */
int yfs_mr_run(const char *const *settings,
               size_t setting_count,
               const char *const *inputs,
               size_t input_count,
               yfs_mr_progress_fn progress,
               void *user);

/*
 The call whose handler runs on this thread, or NULL. It is lent until the handler returns, or until
 a deferred handler's call is answered or passed on. Any thread may use it meanwhile.
 */
const yfs_call *rpcs_current_call(void);

/*
 How many more milliseconds the caller will wait, counted from the call's arrival. YFS_FOREVER if it
 has no timeout or does not tell it, as the lab's own library does not; and for NULL.
 */
uint32_t rpcs_call_time_left(const yfs_call *call);

/*
 Whether the caller has given up: its time has run out, or it has cancelled the call or freed its
 client. A broken connection counts only after five minutes, since the call may be sent again. False for NULL.
 */
bool rpcs_call_abandoned(const yfs_call *call);

int rpcs_call_peer(const yfs_call *call, yfs_peer *peer);

/*
 Answers a call with a status, as a yfs_handler_fn would return it, and a result, which may be NULL.
 YFS_BAD_ARGUMENTS counts only from the handler itself, before it returns. Frees `call` whatever it
 returns. It is safe, and sends nothing, once the server is gone.
 */
int rpcs_reply(yfs_call *call, int status, const yfs_marshall *result);

/*
 Like rpcs_reply, but the caller gets YFS_HANDLER, and finds `message` in its yfs_last_error().
 */
int rpcs_fail(yfs_call *call, const char *message);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* YFS_H */
