/* The functions of CPython that the host's ledger calls. They are the same from 3.10 on. */
#ifndef GPULEAK_HEAP_PYTHON_H
#define GPULEAK_HEAP_PYTHON_H

#include <dlfcn.h>
#include <sys/types.h>

typedef struct gl_python_object object;

/* Declares a pointer with the function's own name. FIND sets it, and says whether it could. */
#define PYTHON(result, name, parameters) static result(*name) parameters
#define FIND(name) (name || (*(void **)&name = dlsym(RTLD_DEFAULT, #name)))

#endif
