"""Renews a lease every millisecond until its input has a line, then prints the longest wait in seconds."""

import gc
import select
import sys
import time

from wire import CLOSE, RENEW, Client


def main() -> None:
    client = Client(int(sys.argv[1]))
    session = client.session()
    # The pauses are to be the server's.
    gc.disable()
    print("renewing", flush=True)
    longest = 0.0
    while not select.select([sys.stdin], [], [], 0.001)[0]:
        sent = time.monotonic()
        client.call((RENEW, session))
        longest = max(longest, time.monotonic() - sent)
    client.call((CLOSE, session))
    print(longest, flush=True)


if __name__ == "__main__":
    main()
