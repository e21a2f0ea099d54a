// Lab code spells it both "fifo.h" and "rpc/fifo.h".
#include "../fifo.h"
