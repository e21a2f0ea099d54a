/* Plain TCP on loopback. */
#ifndef TCP_H
#define TCP_H

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common.h"

/* The echo's messages are about as long as a lock request. */
enum { ECHO_BYTES = 48 };

static inline struct sockaddr_in loopback(int port) {
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

/* Sockets accepted from it send without delay too. */
static inline int socket_without_delay(void) {
    int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    if (fd < 0 || setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on)) err(1, "socket");
    return fd;
}

static inline int dial(const char *port) {
    struct sockaddr_in address = loopback(atoi(port));
    int fd = socket_without_delay();
    if (connect(fd, (struct sockaddr *)&address, sizeof address)) err(1, "connect to port %s", port);
    return fd;
}

/* Prints the port that it was given. */
static inline int listen_and_say_where(void) {
    struct sockaddr_in address = loopback(0);
    socklen_t length = sizeof address;
    int listener = socket_without_delay();
    if (bind(listener, (struct sockaddr *)&address, length) || listen(listener, SOMAXCONN) ||
        getsockname(listener, (struct sockaddr *)&address, &length)) {
        err(1, "listen");
    }
    printf("%d\n", ntohs(address.sin_port));
    fflush(stdout);
    return listener;
}

static inline void send_all(int fd, const void *bytes, size_t length) {
    if (send(fd, bytes, length, MSG_NOSIGNAL) != (ssize_t)length) err(1, "send");
}

#endif
