// Lab code spells it both "marshall.h" and "rpc/marshall.h".
#include "../marshall.h"
