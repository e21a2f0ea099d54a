// << and >> for the types that need no operator of the user's. Included by marshall.h.
#ifndef YFS_COMPAT_OPERATORS_H
#define YFS_COMPAT_OPERATORS_H

namespace yfs_compat {

template <class Given, class Wanted> struct if_same {};
template <class T> struct if_same<T, T> {
    typedef T &reference;
};

} // namespace yfs_compat

#define YFS_OPERATOR(Stream, symbol, parameter) inline Stream &operator symbol(Stream &stream, parameter)
// Some editions of the lab lack these types, and so their users define the operator. Ours is a
// template, which loses to theirs where a plain function would clash with it.
#define YFS_SPARE_OPERATOR(Stream, symbol, parameter) \
    template <class S> typename yfs_compat::if_same<S, Stream>::reference operator symbol(S &stream, parameter)

#define YFS_NUMBER(OPERATOR, Type, suffix, Wire)                             \
    OPERATOR(marshall, <<, Type value) {                                     \
        marshall_##suffix(stream.native_handle(), static_cast<Wire>(value)); \
        return stream;                                                       \
    }                                                                        \
    OPERATOR(unmarshall, >>, Type &value) {                                  \
        unmarshall &in = stream;                                             \
        value = static_cast<Type>(in.read_number<Wire>());                   \
        return stream;                                                       \
    }

YFS_NUMBER(YFS_OPERATOR, char, u8, uint8_t)
YFS_NUMBER(YFS_OPERATOR, unsigned char, u8, uint8_t)
YFS_NUMBER(YFS_OPERATOR, short, u16, uint16_t)
YFS_NUMBER(YFS_OPERATOR, unsigned short, u16, uint16_t)
YFS_NUMBER(YFS_OPERATOR, int, i32, int32_t)
YFS_NUMBER(YFS_OPERATOR, unsigned int, u32, uint32_t)
YFS_NUMBER(YFS_OPERATOR, unsigned long long, u64, uint64_t)
YFS_NUMBER(YFS_SPARE_OPERATOR, long, i64, int64_t)
YFS_NUMBER(YFS_SPARE_OPERATOR, unsigned long, u64, uint64_t)
YFS_NUMBER(YFS_SPARE_OPERATOR, long long, i64, int64_t)
#ifdef YFS_COMPAT_BOOL_AS_INT
YFS_NUMBER(YFS_SPARE_OPERATOR, bool, i32, int32_t)
#else
YFS_NUMBER(YFS_SPARE_OPERATOR, bool, u8, uint8_t)
#endif

inline marshall &operator<<(marshall &stream, const std::string &value) {
    marshall_string(stream.native_handle(), value.data(), value.size());
    return stream;
}

// Without this a string literal would go as a bool.
YFS_SPARE_OPERATOR(marshall, <<, const char *value) { return stream << std::string(value); }

inline unmarshall &operator>>(unmarshall &stream, std::string &value) {
    stream.rawbytes(value, stream.read_number<uint32_t>());
    return stream;
}

#undef YFS_NUMBER
#undef YFS_SPARE_OPERATOR
#undef YFS_OPERATOR

// No edition has these, but solutions add them to marshall.h. They are spare, as above.
template <class S, class A, class B>
typename yfs_compat::if_same<S, marshall>::reference operator<<(S &stream, const std::pair<A, B> &both) {
    stream << both.first;
    stream << both.second;
    return stream;
}

template <class S, class A, class B>
typename yfs_compat::if_same<S, unmarshall>::reference operator>>(S &stream, std::pair<A, B> &both) {
    stream >> both.first;
    stream >> both.second;
    return stream;
}

template <class T> marshall &operator<<(marshall &stream, const std::vector<T> &items) {
    stream << static_cast<unsigned int>(items.size());
    for (size_t i = 0; i < items.size(); i++) {
        // A copy, because the lab lets an element's operator take a reference that is not const.
        T item(items[i]);
        stream << item;
    }
    return stream;
}

template <class T> unmarshall &operator>>(unmarshall &stream, std::vector<T> &items) {
#ifdef YFS_COMPAT_VECTOR_CLEARS
    items.clear();
#endif
    for (size_t left = stream.read_count(); left > 0 && stream.ok(); left--) {
        T item = T();
        stream >> item;
        items.push_back(item);
    }
    return stream;
}

template <class K, class V> marshall &operator<<(marshall &stream, const std::map<K, V> &entries) {
    stream << static_cast<unsigned int>(entries.size());
    for (typename std::map<K, V>::const_iterator entry = entries.begin(); entry != entries.end(); ++entry) {
        stream << entry->first;
        stream << entry->second;
    }
    return stream;
}

template <class K, class V> unmarshall &operator>>(unmarshall &stream, std::map<K, V> &entries) {
    entries.clear();
    for (size_t left = stream.read_count(); left > 0 && stream.ok(); left--) {
        K key = K();
        V value = V();
        stream >> key;
        stream >> value;
        entries[key] = value;
    }
    return stream;
}

#endif
