/* etcd's Lock service, as gRPC straight over nghttp2: etcd has no C library, and none could do less. */
#include <nghttp2/nghttp2.h>
#include <stdbool.h>
#include <string.h>

#include "driver.h"
#include "tcp.h"

enum { GRPC_PREFIX_BYTES = 5, LEASE_SECONDS = 3600 };
/* Protocol buffers: a tag is a field's number and its type. */
enum { NUMBER_1 = 1 << 3, NUMBER_2 = 2 << 3, BYTES_1 = 1 << 3 | 2, BYTES_2 = 2 << 3 | 2 };

/* Every message here is short enough for its lengths to take one byte. */
struct message {
    uint8_t bytes[128];
    size_t length;
};

struct client {
    int fd;
    nghttp2_session *session;
    uint64_t lease;
    struct message request, reply;
    bool answered, succeeded;
};

static void put(struct message *message, const void *bytes, size_t length) {
    if (length > sizeof message->bytes - message->length) errx(1, "etcd: a message is too long");
    memcpy(message->bytes + message->length, bytes, length);
    message->length += length;
}

static void put_number(struct message *message, uint8_t tag, uint64_t number) {
    put(message, &tag, 1);
    do {
        uint8_t digit = (number & 127) | (number > 127) << 7;
        put(message, &digit, 1);
    } while (number >>= 7);
}

static void put_bytes(struct message *message, uint8_t tag, const void *bytes, size_t length) {
    put_number(message, tag, length);
    put(message, bytes, length);
}

static ssize_t give_request(nghttp2_session *session, int32_t stream, uint8_t *out, size_t room, uint32_t *flags,
                            nghttp2_data_source *source, void *user) {
    struct message *request = &((client *)user)->request;
    const uint8_t prefix[GRPC_PREFIX_BYTES] = {0, 0, 0, 0, request->length};

    (void)session, (void)stream, (void)source;
    if (room < sizeof prefix + request->length) errx(1, "etcd: no room to send");
    memcpy(mempcpy(out, prefix, sizeof prefix), request->bytes, request->length);
    *flags |= NGHTTP2_DATA_FLAG_EOF;
    return sizeof prefix + request->length;
}

static int take_reply(nghttp2_session *session, uint8_t flags, int32_t stream, const uint8_t *bytes, size_t length,
                      void *user) {
    (void)session, (void)flags, (void)stream;
    put(&((client *)user)->reply, bytes, length);
    return 0;
}

static int take_header(nghttp2_session *session, const nghttp2_frame *frame, const uint8_t *name, size_t name_length,
                       const uint8_t *value, size_t value_length, uint8_t flags, void *user) {
    (void)session, (void)frame, (void)name_length, (void)flags;
    if (!strcmp((const char *)name, "grpc-message") && value_length) warnx("etcd: %s", value);
    if (!strcmp((const char *)name, "grpc-status")) ((client *)user)->succeeded = *value == '0';
    return 0;
}

static int end_call(nghttp2_session *session, int32_t stream, uint32_t error, void *user) {
    (void)session, (void)stream, (void)error;
    ((client *)user)->answered = true;
    return 0;
}

/* All the frames that are due leave in one write. */
static void flush(client *self) {
    uint8_t batch[4096], *end = batch;
    const uint8_t *frame;
    ssize_t length;

    while ((length = nghttp2_session_mem_send(self->session, &frame)) != 0) {
        if (length < 0 || length > batch + sizeof batch - end) errx(1, "etcd: cannot send");
        end = mempcpy(end, frame, length);
    }
    if (end > batch) send_all(self->fd, batch, end - batch);
}

#define HEADER(name, value) {(uint8_t *)name, (uint8_t *)value, strlen(name), strlen(value), NGHTTP2_NV_FLAG_NONE}

static void call(client *self, const char *method) {
    nghttp2_nv headers[] = {HEADER(":method", "POST"), HEADER(":scheme", "http"), HEADER(":path", method),
                            HEADER(":authority", "localhost"), HEADER("content-type", "application/grpc"),
                            HEADER("te", "trailers")};
    nghttp2_data_provider body = {.read_callback = give_request};
    uint8_t input[4096];

    self->answered = self->succeeded = false;
    self->reply.length = 0;
    nghttp2_submit_request(self->session, NULL, headers, sizeof headers / sizeof *headers, &body, NULL);
    while (!self->answered) {
        flush(self);
        ssize_t got = recv(self->fd, input, sizeof input, 0);
        if (got <= 0 || nghttp2_session_mem_recv(self->session, input, got) < 0) errx(1, "etcd: cannot receive");
    }
    if (!self->succeeded) errx(1, "etcd: %s failed", method);
    self->request.length = 0;
}

client *connect_client(const char *port, long unused) {
    static client self;
    nghttp2_session_callbacks *callbacks;

    (void)unused;
    self = (client){.fd = dial(port), .lease = getpid()};
    if (nghttp2_session_callbacks_new(&callbacks)) errx(1, "out of memory");
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, take_reply);
    nghttp2_session_callbacks_set_on_header_callback(callbacks, take_header);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, end_call);
    if (nghttp2_session_client_new(&self.session, callbacks, &self)) errx(1, "out of memory");
    nghttp2_session_callbacks_del(callbacks);
    nghttp2_submit_settings(self.session, NGHTTP2_FLAG_NONE, NULL, 0);

    put_number(&self.request, NUMBER_1, LEASE_SECONDS);
    put_number(&self.request, NUMBER_2, self.lease);
    call(&self, "/etcdserverpb.Lease/LeaseGrant");
    return &self;
}

void acquire(client *self, uint64_t lock) {
    put_bytes(&self->request, BYTES_1, &lock, sizeof lock);
    put_number(&self->request, NUMBER_2, self->lease);
    call(self, "/v3lockpb.Lock/Lock");
}

void release(client *self, uint64_t lock) {
    /* The last reply is the grant: a header, and then the key that unlocks. */
    const uint8_t *header = self->reply.bytes + GRPC_PREFIX_BYTES, *key = header + 2 + header[1];

    (void)lock;
    if (header[0] != BYTES_1 || key[0] != BYTES_2) errx(1, "etcd: the grant has no key");
    put_bytes(&self->request, BYTES_1, key + 2, key[1]);
    call(self, "/v3lockpb.Lock/Unlock");
}

void close_client(client *self) {
    put_number(&self->request, NUMBER_1, self->lease);
    call(self, "/etcdserverpb.Lease/LeaseRevoke");
    nghttp2_session_del(self->session);
    close(self->fd);
}
