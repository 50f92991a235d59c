/* A plugin that builds a table when it is loaded. Only with -DFIXED does it free it again. */
#include <stdlib.h>

static void *device_table;

__attribute__((constructor)) void register_devices(void) { device_table = calloc(1, 16112); }

#ifdef FIXED
__attribute__((destructor)) void unregister_devices(void) { free(device_table); }
#endif

int is_ready(void) { return device_table != NULL; }
