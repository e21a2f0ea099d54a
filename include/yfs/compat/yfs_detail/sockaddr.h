// The lab's helpers for IPv4 addresses.
#ifndef YFS_COMPAT_SOCKADDR_H
#define YFS_COMPAT_SOCKADDR_H

#include <netdb.h>

#include "prelude.h"

// Throws if the host is unknown. As in the lab, a port that is not a number is 0: replicated
// services pass "" for a primary that they do not know yet, and expect only the bind to fail.
inline void make_sockaddr(const char *host, const char *port, sockaddr_in *address) {
    memset(address, 0, sizeof *address);
    address->sin_family = AF_INET;
    address->sin_port = htons(static_cast<uint16_t>(atoi(port)));
    if (inet_aton(host, &address->sin_addr)) return;
    addrinfo wanted = addrinfo(), *found = NULL;
    wanted.ai_family = AF_INET;
    if (int error = getaddrinfo(host, NULL, &wanted, &found)) {
        throw std::runtime_error(std::string("make_sockaddr: cannot resolve ") + host + ": " + gai_strerror(error));
    }
    address->sin_addr = reinterpret_cast<sockaddr_in *>(found->ai_addr)->sin_addr;
    freeaddrinfo(found);
}

// Takes "host:port", or a bare port for 127.0.0.1.
inline void make_sockaddr(const char *text, sockaddr_in *address) {
    const char *colon = strchr(text, ':');
    if (colon) make_sockaddr(std::string(text, colon).c_str(), colon + 1, address);
    else make_sockaddr("127.0.0.1", text, address);
}

inline bool operator<(const sockaddr_in &left, const sockaddr_in &right) {
    return std::make_pair(left.sin_addr.s_addr, left.sin_port) < std::make_pair(right.sin_addr.s_addr, right.sin_port);
}

#endif
