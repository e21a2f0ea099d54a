/* Uses yfs and another Rust static library in one program, and has each of them panic. */
#define NO_CASES
#include "../check.h"

enum { IN_ACQUIRE = 2 };
/* Only a debug build has it. */
__attribute__((weak)) void yfs_test_panic_at(uint8_t site);
bool neighbour_catches_its_panic(void);

int main(int argc, char **argv) {
    yfs_lock_client *client;
    CHECK(argc == 2);
    MUST(lock_client_new(argv[1], &client));
    MUST(lock_client_acquire(client, 1));
    CHECK(neighbour_catches_its_panic());
    MUST(lock_client_release(client, 1));
    if (yfs_test_panic_at) {
        yfs_test_panic_at(IN_ACQUIRE);
        EXPECT(YFS_INTERNAL, lock_client_acquire(client, 2));
        puts("yfs caught its panic");
    }
    lock_client_free(client);
    return 0;
}
