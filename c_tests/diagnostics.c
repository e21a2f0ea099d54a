/* Error texts and logging. */
#include "rpc_fixture.h"

#include <fcntl.h>

CASE(every_status_has_a_text) {
    CHECK(strcmp(yfs_strerror(YFS_OK), "success") == 0);
    CHECK(strstr(yfs_strerror(YFS_TIMEOUT), "may have run"));
    CHECK(strstr(yfs_strerror(12345), "unknown"));
    CHECK(strchr(yfs_version(), '.'));
}

static void *fail_otherwise(void *unused) {
    CHECK(*yfs_last_error() == '\0');
    EXPECT_ERROR(YFS_INVALID, "server is NULL", rpcs_stop(NULL, 0));
    return unused;
}

CASE(each_thread_has_its_own_last_error) {
    EXPECT(YFS_INVALID, rpcc_cancel(NULL));
    join(start_thread(fail_otherwise, NULL));
    CHECK(strcmp(yfs_last_error(), "client is NULL") == 0);
}

CASE(a_long_error_is_cut_between_characters) {
    for (int shift = 0; shift < 2; shift++) {
        char address[4002] = "";
        yfs_rpcc *client;
        strcat(address, shift ? "x" : "");
        for (int i = 0; i < 2000; i++) strcat(address, "\xc3\xa9");
        EXPECT(YFS_INVALID, rpcc_new(address, &client));
        size_t length = strlen(yfs_last_error());
        CHECK(length > 1000 && length < 1024 && yfs_last_error()[length - 1] == '\xa9');
    }
}

/* Has the library log something, and returns how much reached standard error. */
static long bytes_printed(void) {
    int saved = dup(2), file = open("stderr", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    dup2(file, 2);
    yfs_rpcs *server = start_server();
    yfs_rpcc *client = bound_client(server);
    MUST(rpcc_set_reachable(client, false));
    rpcc_free(client);
    rpcs_free(server);
    dup2(saved, 2);
    return lseek(file, 0, SEEK_CUR);
}

CASE(nothing_is_printed_unasked) {
    unsetenv("YFS_LOG");
    CHECK(bytes_printed() == 0);
}

CASE(the_variable_turns_logging_on) {
    setenv("YFS_LOG", "debug", 1);
    CHECK(bytes_printed() > 0);
}

static int debug_messages;

static void count_messages(void *user, int level, const char *message) {
    CHECK(peek(user) == 0);
    if (level == YFS_LOG_DEBUG && strstr(message, "unreachable")) bump(&debug_messages);
}

CASE(a_callback_takes_the_log_in_place_of_standard_error) {
    int destroyed = 0;
    setenv("YFS_LOG", "debug", 1);
    MUST(yfs_set_log(YFS_LOG_INFO, count_messages, &destroyed, NULL));
    CHECK(bytes_printed() == 0 && debug_messages == 0);
    MUST(yfs_set_log(YFS_LOG_DEBUG, count_messages, &destroyed, count_destruction));
    CHECK(bytes_printed() == 0 && debug_messages > 0);
    MUST(yfs_set_log(YFS_LOG_OFF, NULL, NULL, NULL));
    CHECK(bytes_printed() == 0 && destroyed == 1);
    EXPECT_ERROR(YFS_INVALID, "level", yfs_set_log(9, NULL, NULL, NULL));
}
