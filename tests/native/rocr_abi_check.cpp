// Compiles only if rocr_abi.h agrees with AMD's headers.
#define AMD_INTERNAL_BUILD
#include <cstddef>
#include <hsa/hsa_api_trace.h>

#include "rocr_abi.h"

using core = CoreApiTable;
using amd = AmdExtTable;

#define SAME(a, b) static_assert((long)(a) == (long)(b), #a " is not " #b);
#define CHECK_SLOT(name, table, slot) \
    SAME(offsetof(table, name##_fn), offsetof(gl_hsa_table, slots) + (slot) * sizeof(gl_function))
GL_HSA_CALLED(CHECK_SLOT)
GL_HSA_HOOKED(CHECK_SLOT)
#if HSA_AMD_EXT_API_TABLE_MAJOR_VERSION > 1
GL_HSA_HOOKED_IF_PRESENT(CHECK_SLOT)
#endif

SAME(offsetof(gl_table_version, size), offsetof(ApiTableVersion, minor_id))
SAME(offsetof(gl_hsa_tables, core), offsetof(HsaApiTable, core_))
SAME(offsetof(gl_hsa_tables, amd), offsetof(HsaApiTable, amd_ext_))
SAME(GL_AGENT_INFO_DEVICE, HSA_AGENT_INFO_DEVICE)
SAME(GL_DEVICE_TYPE_GPU, HSA_DEVICE_TYPE_GPU)
static_assert(HSA_API_TABLE_MAJOR_VERSION <= GL_NEWEST_TABLE_OF_TABLES, "a newer table");
static_assert(HSA_CORE_API_TABLE_MAJOR_VERSION <= GL_NEWEST_TABLE, "a newer core table");
static_assert(HSA_AMD_EXT_API_TABLE_MAJOR_VERSION <= GL_NEWEST_TABLE, "a newer extension table");
