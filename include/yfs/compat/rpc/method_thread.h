// Lab code spells it both "method_thread.h" and "rpc/method_thread.h".
#include "../method_thread.h"
