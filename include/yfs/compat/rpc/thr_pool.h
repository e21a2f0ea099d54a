// Lab code spells it both "thr_pool.h" and "rpc/thr_pool.h".
#include "../thr_pool.h"
