// marshall and unmarshall. They are global, so that argument-dependent lookup finds the
// operators that lab code declares for its own types after this header.
#ifndef YFS_COMPAT_MARSHALL_H
#define YFS_COMPAT_MARSHALL_H

#include "yfs_detail/library.h"

#if __has_include(<lang/algorithm.h>)
#include <lang/algorithm.h>
#else
#include "lang/algorithm.h"
#endif

// The library frames real calls itself. The headers are here for code that builds a frame by hand.
struct req_header {
    req_header(int call = 0, int procedure = 0, int client = 0, int server = 0, int finished = 0)
        : xid(call), proc(procedure), clt_nonce(client), srv_nonce(server), xid_rep(finished) {}
    int xid, proc;
    unsigned int clt_nonce, srv_nonce;
    int xid_rep;
};

struct reply_header {
    reply_header(int call = 0, int status = 0) : xid(call), ret(status) {}
    int xid, ret;
};

typedef int rpc_sz_t;
enum { DEFAULT_RPC_SZ = 1024, RPC_HEADER_SZ = sizeof(rpc_sz_t) + sizeof(req_header) };

class marshall {
public:
    marshall() : body_(marshall_new()) {}

    marshall(const marshall &other) : body_(NULL), header_(other.header_) {
        const std::string body = other.str();
        body_ = marshall_new();
        marshall_raw(body_, body.data(), body.size());
    }

    marshall &operator=(marshall other) {
        std::swap(body_, other.body_);
        header_ = other.header_;
        return *this;
    }

    ~marshall() { marshall_free(body_); }

    // What has been written, without the header. Throws if that was more than a message holds.
    std::string str() const {
        const char *bytes;
        const size_t length = lend(&bytes);
        return std::string(bytes, length);
    }
    std::string get_content() const { return str(); }

    // Counts the header.
    int size() const {
        const char *bytes;
        return static_cast<int>(RPC_HEADER_SZ + lend(&bytes));
    }

    void rawbyte(unsigned char byte) { marshall_u8(body_, byte); }
    void rawbytes(const char *bytes, int length) { marshall_raw(body_, bytes, static_cast<size_t>(length)); }
    void pack(int value) { marshall_i32(body_, value); }

    void pack_req_header(const req_header &header) { header_ = header; }
    void pack_reply_header(const reply_header &header) { header_ = req_header(header.xid, header.ret); }

    // Header and body, lent until the next call.
    char *cstr() {
        marshall head;
        const int words[] = {size(), header_.xid, header_.proc, static_cast<int>(header_.clt_nonce),
                             static_cast<int>(header_.srv_nonce), header_.xid_rep};
        for (size_t i = 0; i < sizeof words / sizeof *words; i++) head.pack(words[i]);
        frame_ = head.str() + str();
        return &frame_[0];
    }

    // Header and body in memory from malloc, which the caller frees. Leaves the marshall empty.
    void take_buf(char **bytes, int *length) {
        const char *frame = cstr();
        *bytes = static_cast<char *>(malloc(frame_.size()));
        if (!*bytes) throw std::bad_alloc();
        memcpy(*bytes, frame, frame_.size());
        *length = size();
        marshall_clear(body_);
    }

    yfs_marshall *native_handle() { return body_; }

private:
    size_t lend(const char **bytes) const {
        size_t length = 0;
        yfs_compat::require(marshall_data(body_, bytes, &length), "marshall");
        return length;
    }

    yfs_marshall *body_;
    req_header header_;
    std::string frame_;
};

class unmarshall {
public:
    unmarshall() : body_(NULL), owned_(NULL), size_(0), ok_(false) {}

    // Reads what marshall::str() gave.
    unmarshall(const std::string &body) : owned_(NULL) { take_content(body); }

    // Reads what marshall::take_buf() gave, from the header on, and frees it.
    unmarshall(char *frame, int length) : owned_(NULL) {
        copy(frame, static_cast<size_t>(length), length);
        free(frame);
    }

    // Not defined. C++98 asks for it even where it makes no copy, and a real copy crashed in the lab.
    unmarshall(const unmarshall &);

    ~unmarshall() { unmarshall_free(owned_); }

    void take_content(const std::string &body) {
        copy(body.data(), body.size(), static_cast<int>(RPC_HEADER_SZ + body.size()));
    }

    // Whether every read so far found its bytes; and whether none is left as well.
    bool ok() const { return ok_; }
    bool okdone() const { return ok_ && ind() == size_; }

    // Both count the header.
    int size() const { return size_; }
    int ind() const { return size_ - static_cast<int>(unmarshall_remaining(body_)); }

    unsigned int rawbyte() { return read(unmarshall_u8); }
    void unpack(int *value) { *value = read(unmarshall_i32); }

    void rawbytes(std::string &value, unsigned int length) {
        const char *bytes = NULL;
        if (note(unmarshall_raw(body_, length, &bytes))) value.assign(bytes, length);
    }

    void unpack_req_header(req_header *header) {
        int words[RPC_HEADER_SZ / sizeof(int)];
        for (size_t i = 0; i < sizeof words / sizeof *words; i++) unpack(&words[i]);
        *header = req_header(words[1], words[2], words[3], words[4], words[5]);
    }

    void unpack_reply_header(reply_header *header) {
        req_header words;
        unpack_req_header(&words);
        *header = reply_header(words.xid, words.proc);
    }

    // Reads from a message of the C API's, and frees it in the end if `owned`.
    void reset(yfs_unmarshall *body, bool owned) {
        unmarshall_free(owned_);
        body_ = body;
        owned_ = owned ? body : NULL;
        size_ = static_cast<int>(RPC_HEADER_SZ + unmarshall_remaining(body));
        ok_ = true;
    }

    // Reads with one of the C API's functions. A failure gives 0.
    template <class T> T read(int (*reader)(yfs_unmarshall *, T *)) {
        T value = 0;
        note(reader(body_, &value));
        return value;
    }

private:
    unmarshall &operator=(const unmarshall &);

    bool note(int status) { return ok_ = ok_ && status == YFS_OK; }

    void copy(const char *bytes, size_t length, int size_with_header) {
        yfs_unmarshall *body = NULL;
        yfs_compat::require(unmarshall_new(bytes, length, &body), "unmarshall");
        reset(body, true);
        size_ = size_with_header;
    }

    yfs_unmarshall *body_;
    yfs_unmarshall *owned_;
    int size_;
    bool ok_;
};

#include "yfs_detail/operators.h"

#endif
