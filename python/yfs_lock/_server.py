"""The server of `local:` addresses. It imports next to nothing, since a first lock waits for it."""

import sys

if __name__ == "__main__":
    import posix

    sys.path.insert(0, __file__.rpartition("/")[0])
    posix._exit(__import__("_native").serve(sys.argv[2:]))
