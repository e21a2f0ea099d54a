// marshall and unmarshall. They are global, so that argument-dependent lookup finds the
// operators that lab code declares for its own types after this header.
#ifndef YFS_COMPAT_MARSHALL_H
#define YFS_COMPAT_MARSHALL_H

#include "yfs_detail/library.h"
#include "yfs_detail/shared.h"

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

// Copying takes constant time, as in the lab: copies share their bytes until one is written to.
class marshall {
public:
    marshall() {}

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

    void rawbyte(unsigned char byte) { marshall_u8(native_handle(), byte); }
    void rawbytes(const char *bytes, int length) {
        marshall_raw(native_handle(), bytes, static_cast<size_t>(length));
    }
    void pack(int value) { marshall_i32(native_handle(), value); }

    void pack_req_header(const req_header &header) { header_ = header; }
    void pack_reply_header(const reply_header &header) { header_ = req_header(header.xid, header.ret); }

    // Header and body, lent until the next call.
    char *cstr() {
        frame_ = yfs_compat::shared<char>(new_frame(), free_frame);
        return frame_.get();
    }

    // Header and body in memory from malloc, which the caller frees. Leaves the marshall empty.
    void take_buf(char **bytes, int *length) {
        *bytes = new_frame();
        *length = size();
        body_ = yfs_compat::shared<yfs_marshall>();
    }

    // For writing with the C API, until the marshall is next copied or assigned to.
    yfs_marshall *native_handle() {
        if (body_.is_only_owner()) return body_.get();
        const char *bytes = "";
        size_t length = 0;
        // One that has failed takes no more writes, so it can stay shared.
        if (body_.get() && marshall_data(body_.get(), &bytes, &length) != YFS_OK) return body_.get();
        const yfs_compat::shared<yfs_marshall> own(marshall_new(), marshall_free);
        marshall_raw(own.get(), bytes, length);
        body_ = own;
        return body_.get();
    }

    // For sending with the C API, which takes NULL for an empty message.
    const yfs_marshall *native_handle() const { return body_.get(); }

    // Puts what has been written, or its failure, into an empty marshall of the C API's. This one is not to be used again.
    void move_to(yfs_marshall *empty) {
        yfs_marshall *own = native_handle();
        // Only one that has failed is still shared, and its copies must keep their failure.
        if (body_.is_only_owner()) marshall_swap(own, empty);
        else marshall_fail(empty, yfs_last_error());
    }

private:
    size_t lend(const char **bytes) const {
        size_t length = 0;
        *bytes = "";
        if (body_.get()) yfs_compat::require(marshall_data(body_.get(), bytes, &length), "marshall");
        return length;
    }

    std::string head() const {
        marshall head;
        const int words[] = {size(), header_.xid, header_.proc, static_cast<int>(header_.clt_nonce),
                             static_cast<int>(header_.srv_nonce), header_.xid_rep};
        for (size_t i = 0; i < sizeof words / sizeof *words; i++) head.pack(words[i]);
        return head.str();
    }

    char *new_frame() const {
        const std::string whole = head() + str();
        char *frame = static_cast<char *>(malloc(whole.size() + 1));
        if (!frame) throw std::bad_alloc();
        memcpy(frame, whole.c_str(), whole.size() + 1);
        return frame;
    }

    static void free_frame(char *frame) { free(frame); }

    yfs_compat::shared<yfs_marshall> body_;
    req_header header_;
    yfs_compat::shared<char> frame_;
};

// Copying takes constant time, as in the lab: copies share their bytes, and each has its own place in them.
class unmarshall {
public:
    unmarshall() : next_(NULL), end_(NULL), size_(0), ok_(false) {}

    // Reads what marshall::str() gave.
    unmarshall(const std::string &body) { take_content(body); }

    // Reads what marshall::take_buf() gave, from the header on, and frees it.
    unmarshall(char *frame, int length) {
        adopt(copy_of(frame, static_cast<size_t>(length)), 0);
        free(frame);
    }

    void take_content(const std::string &body) { adopt(copy_of(body.data(), body.size()), RPC_HEADER_SZ); }

    // Whether every read so far found its bytes; and whether none is left as well.
    bool ok() const { return ok_ && body_.get(); }
    bool okdone() const { return ok() && next_ == end_; }

    // Both count the header.
    int size() const { return size_; }
    int ind() const { return size_ - static_cast<int>(remaining()); }

    unsigned int rawbyte() { return read_number<uint8_t>(); }
    void unpack(int *value) { *value = read_number<int32_t>(); }

    void rawbytes(std::string &value, unsigned int length) {
        if (const char *bytes = take(length)) value.assign(bytes, length);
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

    // Takes over the unread part of a message of the C API's, and frees that in the end.
    void reset(yfs_unmarshall *body) { adopt(body, RPC_HEADER_SZ); }

    // Reads a big-endian number. A failure gives 0.
    template <class T> T read_number() {
        const char *bytes = take(sizeof(T));
        uint64_t value = 0;
        for (size_t i = 0; bytes && i < sizeof(T); i++) value = value << 8 | static_cast<unsigned char>(bytes[i]);
        return static_cast<T>(value);
    }

    // Reads the count before a vector or a map, and refuses one that the bytes left cannot hold.
    size_t read_count() {
        const size_t count = read_number<uint32_t>();
        if (count > remaining()) ok_ = false;
        return ok_ ? count : 0;
    }

    // Reads with one of the C API's functions, which gets a copy of what is unread. A failure gives 0.
    template <class T> T read(int (*reader)(yfs_unmarshall *, T *)) {
        if (!ok()) return 0;
        const yfs_compat::shared<yfs_unmarshall> rest(copy_of(next_, remaining()), unmarshall_free);
        T value = 0;
        ok_ = reader(rest.get(), &value) == YFS_OK;
        next_ = end_ - unmarshall_remaining(rest.get());
        return value;
    }

private:
    size_t remaining() const { return static_cast<size_t>(end_ - next_); }

    // The next bytes, or NULL if they are missing or an earlier read has failed.
    const char *take(size_t length) {
        ok_ = ok() && length <= remaining();
        if (!ok_) return NULL;
        next_ += length;
        return next_ - length;
    }

    static yfs_unmarshall *copy_of(const char *bytes, size_t length) {
        yfs_unmarshall *body = NULL;
        yfs_compat::require(unmarshall_new(bytes, length, &body), "unmarshall");
        return body;
    }

    static const char *take_all(yfs_unmarshall *body) {
        const char *bytes = NULL;
        yfs_compat::require(unmarshall_raw(body, unmarshall_remaining(body), &bytes), "unmarshall");
        return bytes;
    }

    void adopt(yfs_unmarshall *body, size_t absent_header) {
        const yfs_compat::shared<yfs_unmarshall> owned(body, unmarshall_free);
        const size_t length = unmarshall_remaining(body);
        next_ = take_all(body);
        end_ = next_ + length;
        body_ = owned;
        size_ = static_cast<int>(absent_header + length);
        ok_ = true;
    }

    // Keeps the bytes that the two pointers are in.
    yfs_compat::shared<yfs_unmarshall> body_;
    const char *next_, *end_;
    int size_;
    bool ok_;
};

#include "yfs_detail/operators.h"

#endif
