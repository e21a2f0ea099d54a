// C++17 values as the bytes of a call, for yfs/rpc.hpp. Whatever the lab can marshal has the lab's bytes.
//
// A struct of yours lists its fields:
//
//     struct point {
//         int x, y;
//         static constexpr auto fields = std::tuple(&point::x, &point::y);
//     };
//
// For a type that you cannot change, specialise yfs::codec as this file does.
#ifndef YFS_MARSHAL_HPP
#define YFS_MARSHAL_HPP

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

#include "../yfs.hpp"

namespace yfs {

// Has `static void write(yfs_marshall *, const T &)` and `static T read(yfs_unmarshall *)`.
template <class T, class = void> struct codec {
    static_assert(sizeof(T) == 0, "yfs cannot marshal this type: give it `fields`, or specialise yfs::codec");
};

// A failure sticks to the marshall, and fails the call or the reply that is given it.
template <class... T> void marshal([[maybe_unused]] yfs_marshall *out, const T &...values) {
    (codec<T>::write(out, values), ...);
}

// Throws yfs::error if the bytes run out.
template <class T> T unmarshal(yfs_unmarshall *in) { return codec<T>::read(in); }

namespace detail {

template <class T> T read_number(int (*reader)(yfs_unmarshall *, T *), yfs_unmarshall *in) {
    T value;
    check(reader(in, &value));
    return value;
}

inline std::string_view borrow_string(yfs_unmarshall *in) {
    const char *bytes;
    size_t length;
    check(unmarshall_string(in, &bytes, &length));
    return {bytes, length};
}

template <class To, class From> To same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

// A struct may hold others of its own kind, and a message must not be able to overflow the stack with them.
class nesting {
public:
    explicit nesting(yfs_unmarshall *in) {
        if (depth_ == 100) check(unmarshall_fail(in, "structs are nested more than 100 deep, the limit"));
        depth_++;
    }
    nesting(const nesting &) = delete;
    ~nesting() { depth_--; }

private:
    static inline thread_local int depth_ = 0;
};

template <class Map> struct map_codec {
    static void write(yfs_marshall *out, const Map &map) {
        marshall_u32(out, static_cast<uint32_t>(map.size()));
        for (const auto &[key, value] : map) yfs::marshal(out, key, value);
    }

    static Map read(yfs_unmarshall *in) {
        Map map;
        for (size_t count = read_number(unmarshall_count, in); count > 0; count--) {
            auto key = unmarshal<typename Map::key_type>(in);
            map.insert_or_assign(std::move(key), unmarshal<typename Map::mapped_type>(in));
        }
        return map;
    }
};

} // namespace detail

template <> struct codec<bool> {
    static void write(yfs_marshall *out, bool value) { marshall_bool(out, value); }
    static bool read(yfs_unmarshall *in) { return detail::read_number(unmarshall_bool, in); }
};

// An integer or an enum takes as many bytes as it has.
template <class T> struct codec<T, std::enable_if_t<std::is_integral_v<T> || std::is_enum_v<T>>> {
    static_assert(sizeof(T) <= 8, "yfs marshals integers of at most 64 bits");

    static void write(yfs_marshall *out, T value) {
        if constexpr (sizeof(T) == 1) marshall_u8(out, static_cast<uint8_t>(value));
        else if constexpr (sizeof(T) == 2) marshall_u16(out, static_cast<uint16_t>(value));
        else if constexpr (sizeof(T) == 4) marshall_u32(out, static_cast<uint32_t>(value));
        else marshall_u64(out, static_cast<uint64_t>(value));
    }

    static T read(yfs_unmarshall *in) {
        if constexpr (sizeof(T) == 1) return static_cast<T>(detail::read_number(unmarshall_u8, in));
        else if constexpr (sizeof(T) == 2) return static_cast<T>(detail::read_number(unmarshall_u16, in));
        else if constexpr (sizeof(T) == 4) return static_cast<T>(detail::read_number(unmarshall_u32, in));
        else return static_cast<T>(detail::read_number(unmarshall_u64, in));
    }
};

// The bits of IEEE 754, as an integer of the same size.
template <class T> struct codec<T, std::enable_if_t<std::is_same_v<T, float> || std::is_same_v<T, double>>> {
    using bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

    static void write(yfs_marshall *out, T value) { yfs::marshal(out, detail::same_bits<bits>(value)); }
    static T read(yfs_unmarshall *in) { return detail::same_bits<T>(unmarshal<bits>(in)); }
};

// It has no `read`: a view would outlive its message, anywhere but as a whole argument of a handler.
template <> struct codec<std::string_view> {
    static void write(yfs_marshall *out, std::string_view text) { marshall_string(out, text.data(), text.size()); }
};

template <> struct codec<std::string> {
    static void write(yfs_marshall *out, const std::string &text) { yfs::marshal(out, std::string_view(text)); }
    static std::string read(yfs_unmarshall *in) { return std::string(detail::borrow_string(in)); }
};

template <class T> struct codec<std::vector<T>> {
    // Such a vector has the bytes of a string, and is copied in one step.
    static constexpr bool is_bytes = std::is_integral_v<T> && sizeof(T) == 1 && !std::is_same_v<T, bool>;

    static void write(yfs_marshall *out, const std::vector<T> &items) {
        if constexpr (is_bytes) {
            marshall_string(out, reinterpret_cast<const char *>(items.data()), items.size());
        } else {
            marshall_u32(out, static_cast<uint32_t>(items.size()));
            for (const T &item : items) yfs::marshal(out, item);
        }
    }

    static std::vector<T> read(yfs_unmarshall *in) {
        if constexpr (is_bytes) {
            std::string_view bytes = detail::borrow_string(in);
            return std::vector<T>(bytes.begin(), bytes.end());
        } else {
            size_t count = detail::read_number(unmarshall_count, in);
            std::vector<T> items;
            // The count is the peer's word, so it buys no more memory than the message has bytes.
            items.reserve(std::min(count, unmarshall_remaining(in) / sizeof(T)));
            while (count-- > 0) items.push_back(unmarshal<T>(in));
            return items;
        }
    }
};

template <class K, class V, class Less> struct codec<std::map<K, V, Less>> : detail::map_codec<std::map<K, V, Less>> {};

template <class K, class V, class Hash, class Equal>
struct codec<std::unordered_map<K, V, Hash, Equal>> : detail::map_codec<std::unordered_map<K, V, Hash, Equal>> {};

template <class T> struct codec<std::optional<T>> {
    static void write(yfs_marshall *out, const std::optional<T> &value) {
        yfs::marshal(out, value.has_value());
        if (value) yfs::marshal(out, *value);
    }

    static std::optional<T> read(yfs_unmarshall *in) {
        if (!unmarshal<bool>(in)) return std::nullopt;
        return std::optional<T>(std::in_place, unmarshal<T>(in));
    }
};

template <class... T> struct codec<std::tuple<T...>> {
    static void write(yfs_marshall *out, const std::tuple<T...> &values) {
        std::apply([&](const T &...each) { yfs::marshal(out, each...); }, values);
    }

    // Braces fix the order of the reads.
    static std::tuple<T...> read([[maybe_unused]] yfs_unmarshall *in) { return std::tuple<T...>{unmarshal<T>(in)...}; }
};

template <class A, class B> struct codec<std::pair<A, B>> {
    static void write(yfs_marshall *out, const std::pair<A, B> &pair) { yfs::marshal(out, pair.first, pair.second); }
    static std::pair<A, B> read(yfs_unmarshall *in) { return {unmarshal<A>(in), unmarshal<B>(in)}; }
};

template <class T> struct codec<T, std::void_t<decltype(T::fields)>> {
    static void write(yfs_marshall *out, const T &value) {
        std::apply([&](auto... field) { yfs::marshal(out, value.*field...); }, T::fields);
    }

    static T read(yfs_unmarshall *in) {
        detail::nesting level(in);
        T value{};
        auto fill = [in](auto &field) { field = unmarshal<std::remove_reference_t<decltype(field)>>(in); };
        std::apply([&](auto... field) { (fill(value.*field), ...); }, T::fields);
        return value;
    }
};

} // namespace yfs

#endif
