// In a tree that yfs-port has prepared, each function of yfs.h is a macro over YFS_LOADED, which
// finds it in the shared library. That is how an unchanged makefile gets by without -lyfs.
#ifndef YFS_COMPAT_LOADER_H
#define YFS_COMPAT_LOADER_H

#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

#define YFS_LOADED(name, number) (yfs_compat::loaded<__typeof__(&name), number>(#name))

namespace yfs_compat {

// Ends the program as the dynamic linker would have, had the program been linked as usual.
inline void *require_loaded(void *found) {
    if (found) return found;
    fprintf(stderr, "cannot load yfs: %s; run yfs-port on this program's tree again\n", dlerror());
    _exit(127);
}

inline void *open_library() {
    // On another machine, the usual search may still find it.
    const char *path = access(YFS_COMPAT_LIBRARY, F_OK) == 0 ? YFS_COMPAT_LIBRARY : "libyfs.so.0";
    return require_loaded(dlopen(path, RTLD_NOW));
}

inline void *find_function(const char *name) {
    static void *const library = open_library();
    return require_loaded(dlsym(library, name));
}

// The number gives each function a variable of its own.
template <class Function, int Number> Function loaded(const char *name) {
    static const Function function = reinterpret_cast<Function>(find_function(name));
    return function;
}

} // namespace yfs_compat

#endif
