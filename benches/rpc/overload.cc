// Offers a server that can do 200 calls a second half of that, then five times that, then half again,
// all with timeouts of 300 ms. Its handlers sleep, so the figures hardly depend on the processor.
#include <err.h>
#include <grpcpp/grpcpp.h>
#include <semaphore.h>
#include <yfs/rpc.hpp>

#include <atomic>
#include <thread>

#include "echo.grpc.pb.h"

using namespace std::chrono_literals;
using std::chrono::steady_clock;
using std::chrono::system_clock;

constexpr auto WORK = 20ms, TIMEOUT = 300ms;
constexpr int SLOTS = 4, CAPACITY = SLOTS * (1s / WORK);
constexpr int SECONDS = 9, FIRST_BUSY_SECOND = 1, FIRST_CALM_SECOND = 6;

// What the handlers compete for, as they might for a database's connections.
static sem_t slots;
static std::atomic<int> running;

// False if, once it has a slot, the caller's time would not do.
static bool work(const std::function<bool()> &has_time) {
    running++;
    while (sem_wait(&slots)) continue;
    bool is_worth_it = has_time();
    if (is_worth_it) std::this_thread::sleep_for(WORK);
    sem_post(&slots);
    running--;
    return is_worth_it;
}

// Of the calls that were started in one second.
struct second {
    int offered, in_time, refused, timed_out, most_running;

    int pending() const { return offered - in_time - refused - timed_out; }
};

// A server and its client.
struct service {
    virtual ~service() = default;
    virtual void start_call(second *counts) = 0;
    // Waits a millisecond at most.
    virtual void collect() = 0;
};

class yfs_service : public service {
public:
    // With a cap the handler works even for a caller that has left, and only the server protects it.
    explicit yfs_service(bool has_cap)
        : server_(has_cap ? "0?handlers=" + std::to_string(SLOTS) : "0"), client_(server_.address()) {
        server_.handle(procedure, [has_cap] {
            auto has_time = [&] { return has_cap || yfs::rpc::current_call().time_left().ms > WORK.count(); };
            if (!work(has_time)) throw std::runtime_error("too late");
        });
    }

    void start_call(second *counts) override {
        auto count = [counts](yfs::rpc::reply<void> reply) {
            if (reply.status() == YFS_OK) counts->in_time++;
            else if (reply.status() == YFS_TIMEOUT) counts->timed_out++;
            else if (reply.status() == YFS_LIMIT || reply.status() == YFS_HANDLER) counts->refused++;
            else reply.get();
        };
        client_.start(procedure(), count, TIMEOUT);
    }

    void collect() override {
        pollfd readable = {client_.fd(), POLLIN, 0};
        poll(&readable, 1, 1);
        client_.dispatch();
    }

private:
    static constexpr yfs::rpc::procedure<void()> procedure{2};

    yfs::rpc::server server_;
    yfs::rpc::client client_;
};

// Its synchronous server, with no cap.
class grpc_service : public service, bench::Echoer::Service {
public:
    grpc_service() {
        grpc::ServerBuilder builder;
        int port = 0;
        builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port).RegisterService(this);
        server_ = builder.BuildAndStart();
        if (!server_) errx(1, "gRPC cannot listen");
        grpc::ChannelArguments options;
        options.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
        auto channel = grpc::CreateCustomChannel("ipv4:127.0.0.1:" + std::to_string(port), grpc::InsecureChannelCredentials(), options);
        if (!channel->WaitForConnected(system_clock::now() + 60s)) errx(1, "gRPC cannot connect");
        stub_ = bench::Echoer::NewStub(channel);
    }

    void start_call(second *counts) override {
        call *started = new call;
        started->counts = counts;
        started->context.set_deadline(system_clock::now() + TIMEOUT);
        started->reader = stub_->AsyncEcho(&started->context, {}, &queue_);
        started->reader->Finish(&started->reply, &started->status, started);
    }

    void collect() override {
        void *tag;
        bool is_ok;
        for (auto until = system_clock::now() + 1ms; queue_.AsyncNext(&tag, &is_ok, until) == queue_.GOT_EVENT;) {
            std::unique_ptr<call> ended(static_cast<call *>(tag));
            if (ended->status.ok()) ended->counts->in_time++;
            else if (ended->status.error_code() == grpc::DEADLINE_EXCEEDED) ended->counts->timed_out++;
            else if (ended->status.error_code() == grpc::RESOURCE_EXHAUSTED) ended->counts->refused++;
            else errx(1, "%s", ended->status.error_message().c_str());
        }
    }

private:
    struct call {
        second *counts;
        grpc::ClientContext context;
        bench::Payload reply;
        grpc::Status status;
        std::unique_ptr<grpc::ClientAsyncResponseReader<bench::Payload>> reader;
    };

    grpc::Status Echo(grpc::ServerContext *context, const bench::Payload *, bench::Payload *) override {
        bool has_worked = work([&] { return context->deadline() - system_clock::now() > WORK; });
        return has_worked ? grpc::Status::OK : grpc::Status(grpc::RESOURCE_EXHAUSTED, "too late");
    }

    std::unique_ptr<grpc::Server> server_;
    grpc::CompletionQueue queue_;
    std::unique_ptr<bench::Echoer::Stub> stub_;
};

static bool is_busy(int second) { return second >= FIRST_BUSY_SECOND && second < FIRST_CALM_SECOND; }

static void report(const second *seconds) {
    double worst_busy = 1e9, all_busy = 0, worst_calm = 1;
    puts("| Second | Offered | In time | Refused | Timed out | Most handlers running |");
    puts("|--:|--:|--:|--:|--:|--:|");
    for (int i = 0; i < SECONDS; i++) {
        const auto &[offered, in_time, refused, timed_out, most_running] = seconds[i];
        printf("| %d | %d | %d | %d | %d | %d |\n", i + 1, offered, in_time, refused, timed_out, most_running);
        if (is_busy(i)) {
            worst_busy = std::min<double>(worst_busy, in_time);
            all_busy += in_time;
        }
        if (i > FIRST_CALM_SECOND) worst_calm = std::min(worst_calm, double(in_time) / offered);
    }
    printf("\nIn time during the overload: %.0f%% of capacity, and %.0f%% in its worst second.\n",
           100 * all_busy / CAPACITY / (FIRST_CALM_SECOND - FIRST_BUSY_SECOND), 100 * worst_busy / CAPACITY);
    printf("In time, from a second after it: %.0f%% of the calls.\n\n", 100 * worst_calm);
}

static void run(const char *title, service &&trial) {
    second seconds[SECONDS] = {};
    auto due = steady_clock::now();
    for (int i = 0; i < SECONDS; i++) {
        int rate = is_busy(i) ? 5 * CAPACITY : CAPACITY / 2;
        for (second &counts = seconds[i]; counts.offered < rate; due += 1000000us / rate) {
            while (steady_clock::now() < due) trial.collect();
            counts.offered++;
            counts.most_running = std::max(counts.most_running, running.load());
            trial.start_call(&counts);
        }
    }
    for (const second &counts : seconds) {
        while (counts.pending() > 0) trial.collect();
    }
    printf("%s\n\n", title);
    report(seconds);
}

int main() {
    sem_init(&slots, false, SLOTS);
    run("With handlers=N:", yfs_service(true));
    run("With no cap, and a handler that checks its deadline:", yfs_service(false));
    run("gRPC, with the same handler:", grpc_service());
}
