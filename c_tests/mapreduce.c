/* Runs jobs through the library. It starts in a folder that holds `in`, with `yfs` on the PATH. */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <yfs.h>

static const char *inputs[] = {"in"};

static int run(const char *extra, yfs_mr_progress_fn progress) {
    const char *settings[] = {"map=cat", "reduce=uniq", "output=out", "reduces=1", "memory=2MiB", extra};
    return yfs_mr_run(settings, 6, inputs, 1, progress, NULL);
}

static bool fails(const char *extra, int status, const char *cause) {
    return run(extra, NULL) == status && strstr(yfs_last_error(), cause);
}

static bool until_started(void *user, const yfs_mr_progress *progress) {
    assert(!user && progress->maps == 1 && progress->finished == 0);
    return access("started", F_OK) != 0;
}

int main(void) {
    assert(fails(NULL, YFS_INVALID, "NULL"));
    assert(fails("colour=red", YFS_INVALID, "unknown setting \"colour\""));
    assert(fails("task-timeout=soon", YFS_INVALID, "task-timeout"));
    assert(fails("overwrite=no", YFS_INVALID, "takes no value"));
    assert(fails("app=x.so", YFS_INVALID, "either"));
    assert(fails("yfs=./absent", YFS_SYSTEM, "absent"));
    assert(fails("yfs=false", YFS_JOB_FAILED, "no worker can start"));
    assert(fails("map=exit 3", YFS_JOB_FAILED, "status 3"));
    assert(run("map=touch started; sleep 300", until_started) == YFS_CANCELLED);
    assert(access("out", F_OK) != 0);
    assert(waitpid(-1, NULL, WNOHANG) == -1 && errno == ECHILD);

    /* Many daemons ignore SIGCHLD, and so get no exit status from any child. */
    signal(SIGCHLD, SIG_IGN);
    assert(run("workers=2", NULL) == YFS_OK);
    assert(fails("workers=2", YFS_INVALID, "exists already"));
    return 0;
}
