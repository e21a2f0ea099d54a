// Lab code spells it both "jsl_log.h" and "rpc/jsl_log.h".
#include "../jsl_log.h"
