// The larger and the smaller of two constants.
#ifndef YFS_COMPAT_ALGORITHM_H
#define YFS_COMPAT_ALGORITHM_H

template <int Left, int Right> struct static_max {
    static const int value = Left < Right ? Right : Left;
};

template <int Left, int Right> struct static_min {
    static const int value = Right < Left ? Right : Left;
};

#endif
