/* Compiles only if openmp_abi.h agrees with the OpenMP runtime's header. */
#include <omp-tools.h>
#include <stddef.h>

#include "openmp_abi.h"

#define SAME(a, b) _Static_assert((long)(a) == (long)(b), #a " is not " #b);
SAME(GL_CALLBACK_DATA_OP, ompt_callback_target_data_op_emi)
SAME(GL_SET_SOMETIMES, ompt_set_sometimes)
SAME(GL_SCOPE_BEGIN, ompt_scope_begin)
SAME(GL_SCOPE_END, ompt_scope_end)
SAME(GL_DATA_ALLOC, ompt_target_data_alloc)
SAME(GL_DATA_DELETE, ompt_target_data_delete)
SAME(GL_DATA_ALLOC_ASYNC, ompt_target_data_alloc_async)
SAME(GL_DATA_DELETE_ASYNC, ompt_target_data_delete_async)
SAME(sizeof(gl_ompt_tool), sizeof(ompt_start_tool_result_t))
SAME(offsetof(gl_ompt_tool, finalize), offsetof(ompt_start_tool_result_t, finalize))
