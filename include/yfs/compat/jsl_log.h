// jsl_log(level, format, ...) prints to stdout once jsl_set_debug has been given that level or more.
#ifndef YFS_COMPAT_JSL_LOG_H
#define YFS_COMPAT_JSL_LOG_H

#include <stdio.h>
#include <stdlib.h>

enum dbcode { JSL_DBG_OFF, JSL_DBG_1, JSL_DBG_2, JSL_DBG_3, JSL_DBG_4 };

// Weak, so that every file that includes this shares one variable.
__attribute__((weak)) int JSL_DEBUG_LEVEL;

inline void jsl_set_debug(int level) { JSL_DEBUG_LEVEL = level; }

#define jsl_log(level, ...) ((void)(abs(static_cast<int>(level)) <= JSL_DEBUG_LEVEL && printf(__VA_ARGS__)))

#endif
