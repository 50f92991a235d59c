/* The part of ROCr's tool interface that the ledger reads. Its tables only ever grow at the end.
 * tests/native/rocr_abi_check.cpp compares this with AMD's headers. */
#ifndef GPULEAK_ROCR_ABI_H
#define GPULEAK_ROCR_ABI_H

#include <stdint.h>

typedef void (*gl_function)(void);

/* AMD keeps a table's size in bytes in what it calls the minor version. */
typedef struct { uint32_t major, size, step, reserved; } gl_table_version;
typedef struct { gl_table_version version; gl_function slots[]; } gl_hsa_table;
typedef struct { gl_table_version version; gl_hsa_table *core, *amd; } gl_hsa_tables;

/* The major versions whose slots are known: ROCm 5's is 1, and ROCm 6's is 2. */
enum { GL_NEWEST_TABLE = 2, GL_NEWEST_TABLE_OF_TABLES = 3 };
enum { GL_AGENT_INFO_DEVICE = 17, GL_DEVICE_TYPE_GPU = 1 };

/* X(function, table, its slot there) */
#define GL_HSA_CALLED(X) \
    X(hsa_iterate_agents, core, 5) X(hsa_agent_get_info, core, 6) X(hsa_amd_agent_iterate_memory_pools, amd, 12)
#define GL_HSA_HOOKED(X) \
    X(hsa_memory_allocate, core, 33) X(hsa_memory_free, core, 34) \
    X(hsa_queue_create, core, 7) X(hsa_queue_destroy, core, 9) \
    X(hsa_amd_memory_pool_allocate, amd, 13) X(hsa_amd_memory_pool_free, amd, 14) \
    X(hsa_amd_memory_lock, amd, 22) X(hsa_amd_memory_unlock, amd, 23) X(hsa_amd_memory_lock_to_pool, amd, 42) \
    X(hsa_amd_ipc_memory_attach, amd, 31) X(hsa_amd_ipc_memory_detach, amd, 32)
/* These came with ROCm 6, and are hooked where the table is long enough. */
#define GL_HSA_HOOKED_IF_PRESENT(X) \
    X(hsa_amd_vmem_handle_create, amd, 57) X(hsa_amd_vmem_handle_release, amd, 58) \
    X(hsa_amd_vmem_map, amd, 59) X(hsa_amd_vmem_unmap, amd, 60) X(hsa_amd_vmem_retain_alloc_handle, amd, 65)

#endif
