// Lab code spells it both "rpc.h" and "rpc/rpc.h".
#include "../rpc.h"
