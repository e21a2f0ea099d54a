/* Loads, uses and unloads the library many times: guest_dlopen PATH-OF-LIBRARY */
#define NO_CASES
#include "check.h"

#include <dirent.h>
#include <dlfcn.h>

#define LOADED(function) ((__typeof__(&function))dlsym(library, #function))

static int count_entries(const char *path) {
    int count = 0;
    DIR *directory = opendir(path);
    while (readdir(directory)) count++;
    closedir(directory);
    return count;
}

static void load_use_and_unload(const char *path, bool tidily) {
    yfs_lock_server *server;
    yfs_lock_client *client;
    char address[128];
    void *library = dlopen(path, RTLD_NOW);
    if (!library) FAIL("%s", dlerror());
    CHECK(LOADED(lock_server_new)("0", &server) == YFS_OK);
    snprintf(address, sizeof address, "%s?cache=on&lease=2m&timeout=2m", LOADED(lock_server_address)(server));
    CHECK(LOADED(lock_client_new)(address, &client) == YFS_OK);
    CHECK(LOADED(lock_client_acquire)(client, 1) == YFS_OK && LOADED(lock_client_release)(client, 1) == YFS_OK);
    if (tidily) {
        LOADED(lock_client_free)(client);
        LOADED(lock_server_free)(server);
    }
    CHECK(dlclose(library) == 0);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    int threads = count_entries("/proc/self/task"), descriptors = count_entries("/proc/self/fd");
    for (int round = 0; round < 30; round++) load_use_and_unload(argv[1], true);
    EVENTUALLY(count_entries("/proc/self/task") == threads && count_entries("/proc/self/fd") == descriptors);
    /* Its threads run on after this one, and its exit hook wakes them. */
    load_use_and_unload(argv[1], false);
    return 0;
}
