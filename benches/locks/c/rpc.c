/* A plain rpcc call in place of each pair. The option is the size of its argument. */
#include <stdlib.h>

#include "driver.h"
#include "rpc.h"

enum { PATIENCE_MS = 60000 };

struct client {
    yfs_rpcc *rpcc;
    yfs_marshall *args;
    char *bytes;
    size_t size;
};

client *connect_client(const char *address, long size) {
    static client self;
    self = (client){.args = marshall_new(), .bytes = calloc(size + 1, 1), .size = size};
    check(rpcc_new(address, &self.rpcc));
    check(rpcc_bind(self.rpcc, PATIENCE_MS));
    return &self;
}

void acquire(client *self, uint64_t lock) {
    yfs_unmarshall *result;
    uint64_t size;

    (void)lock;
    marshall_clear(self->args);
    marshall_string(self->args, self->bytes, self->size);
    check(rpcc_call(self->rpcc, MEASURE, self->args, &result, PATIENCE_MS));
    check(unmarshall_u64(result, &size));
    if (size != self->size) errx(1, "the handler got the wrong number of bytes");
    unmarshall_free(result);
}

void release(client *self, uint64_t lock) { (void)self, (void)lock; }

void close_client(client *self) {
    rpcc_free(self->rpcc);
    marshall_free(self->args);
    free(self->bytes);
}
