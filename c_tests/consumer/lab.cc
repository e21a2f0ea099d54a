// The least program that needs the lab's headers and the library: lab ADDRESS
#include "rpc.h"

int main(int, char **argv) {
    sockaddr_in address;
    make_sockaddr(argv[1], &address);
    printf("bind gave %d\n", rpcc(address).bind());
}
