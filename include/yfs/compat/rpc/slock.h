// Lab code spells it both "slock.h" and "rpc/slock.h".
#include "../slock.h"
