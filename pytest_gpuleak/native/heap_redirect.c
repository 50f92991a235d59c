/* Redirects calls by rewriting each loaded library's table of imported functions. */
#define _GNU_SOURCE
#include "heap.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
enum { CALL_SLOT = R_X86_64_JUMP_SLOT, ADDRESS_SLOT = R_X86_64_GLOB_DAT, VARIABLE = R_X86_64_64 };
#elif defined(__aarch64__)
enum { CALL_SLOT = R_AARCH64_JUMP_SLOT, ADDRESS_SLOT = R_AARCH64_GLOB_DAT, VARIABLE = R_AARCH64_ABS64 };
#else /* nothing matches, so the ledger reports that it cannot be installed */
enum { CALL_SLOT = -1, ADDRESS_SLOT = -2, VARIABLE = -3 };
#endif

typedef struct {
    char *name;
    uintptr_t base;
    const ElfW(Phdr) *headers;
    size_t header_count;
} library;

typedef struct {
    library *all;
    size_t count;
} libraries;

static int note_library(struct dl_phdr_info *info, size_t size, void *context) {
    libraries *found = context;
    library *longer = realloc(found->all, (found->count + 1) * sizeof *longer);
    (void)size;
    if (!longer) return 1;
    found->all = longer;
    /* The program comes first, and dlopen knows it by no name. */
    char *name = found->count ? strdup(info->dlpi_name) : NULL;
    if (found->count && !name) return 1;
    longer[found->count++] = (library){name, info->dlpi_addr, info->dlpi_phdr, info->dlpi_phnum};
    return 0;
}

static int lies_in(const library *l, uint32_t segment_type, uintptr_t address) {
    for (const ElfW(Phdr) *h = l->headers; h < l->headers + l->header_count; h++)
        if (h->p_type == segment_type && address - (l->base + h->p_vaddr) < h->p_memsz) return 1;
    return 0;
}

/* Calls `visit` for each library until it returns true. Opening a library waits for another
 * thread that is still loading it, and keeps it from being unloaded. */
static void each_library(int (*visit)(const library *, void *handle, void *), void *context) {
    libraries found = {0};
    int done = 0;
    dl_iterate_phdr(note_library, &found);
    for (library *l = found.all; l < found.all + found.count; l++) {
        void *handle = done ? NULL : dlopen(l->name, RTLD_LAZY | RTLD_NOLOAD);
        struct link_map *map;
        if (handle && !dlinfo(handle, RTLD_DI_LINKMAP, &map) && map->l_addr == l->base)
            done = visit(l, handle, context);
        if (handle) dlclose(handle);
        free(l->name);
    }
    free(found.all);
    dlerror();
}

typedef struct {
    const ElfW(Sym) *symbols;
    const char *names;
    const ElfW(Rela) *first[2], *end[2]; /* calls, and addresses that were taken */
} imports;

static imports imports_of(const library *l) {
    uintptr_t value[DT_JMPREL + 1] = {0}, relative = 0;
    static const int addresses[] = {DT_SYMTAB, DT_STRTAB, DT_JMPREL, DT_RELA};
    for (const ElfW(Phdr) *h = l->headers; h < l->headers + l->header_count; h++)
        if (h->p_type == PT_DYNAMIC)
            for (const ElfW(Dyn) *d = (const void *)(l->base + h->p_vaddr); d->d_tag; d++) {
                if (d->d_tag > 0 && d->d_tag <= DT_JMPREL) value[d->d_tag] = d->d_un.d_val;
                if (d->d_tag == DT_RELACOUNT) relative = d->d_un.d_val;
            }
    for (size_t i = 0; i < sizeof addresses / sizeof *addresses; i++) /* musl leaves offsets */
        if (value[addresses[i]] && value[addresses[i]] < l->base) value[addresses[i]] += l->base;
    return (imports){
        (const void *)value[DT_SYMTAB],
        (const void *)value[DT_STRTAB],
        {(const void *)value[DT_JMPREL], (const void *)(value[DT_RELA] + relative * sizeof(ElfW(Rela)))},
        {(const void *)(value[DT_JMPREL] + value[DT_PLTRELSZ]), (const void *)(value[DT_RELA] + value[DT_RELASZ])},
    };
}

/* A program that takes an imported function's address gets a stub, which calls through its table. */
static int has_a_stub(const library *l, const char *name, void *address) {
    imports table = imports_of(l);
    if (!lies_in(l, PT_LOAD, (uintptr_t)address)) return 0;
    for (const ElfW(Rela) *r = table.first[0]; r < table.end[0]; r++) {
        const ElfW(Sym) *symbol = &table.symbols[ELF64_R_SYM(r->r_info)];
        if (symbol->st_shndx == SHN_UNDEF && !strcmp(table.names + symbol->st_name, name)) return 1;
    }
    return 0;
}

static int find_definition(const library *l, void *handle, void *context) {
    gl_hook *wanted = context;
    void *address = dlsym(handle, wanted->name);
    int is_here = l->name ? lies_in(l, PT_LOAD, (uintptr_t)address) : !has_a_stub(l, wanted->name, address);
    if (address && is_here) wanted->real = address;
    return wanted->real != NULL;
}

void *gl_definition(const char *name) {
    gl_hook wanted = {.name = name};
    each_library(find_definition, &wanted);
    return wanted.real;
}

static int is_loader(const library *l) { return l->base && l->base == getauxval(AT_BASE); }

static int measure_loader(const library *l, void *handle, void *context) {
    (void)handle;
    for (const ElfW(Phdr) *h = l->headers; is_loader(l) && h < l->headers + l->header_count; h++)
        if (h->p_type == PT_LOAD) *(gl_span *)context = (gl_span){l->base, h->p_vaddr + h->p_memsz};
    return is_loader(l);
}

gl_span gl_loader(void) {
    gl_span found = {0, 0};
    each_library(measure_loader, &found);
    return found;
}

static int rewrite(const library *l, void **slot, void *function) {
    uintptr_t size = (uintptr_t)sysconf(_SC_PAGESIZE), page = (uintptr_t)slot & ~(size - 1);
    /* The loader protects the pages that this segment covers up to their ends. */
    int is_protected = lies_in(l, PT_GNU_RELRO, page + size - 1);
    if (mprotect((void *)page, size, PROT_READ | PROT_WRITE)) return 0;
    __atomic_store_n(slot, function, __ATOMIC_RELEASE);
    if (is_protected) mprotect((void *)page, size, PROT_READ);
    return 1;
}

typedef struct {
    const gl_hook *hooks;
    size_t count, changed;
    int to_hooks;
} job;

/* A variable that starts out as the address of a function, as libxml2's xmlMalloc does. */
static int is_function_pointer(const library *l, const ElfW(Rela) *r) {
    if ((int64_t)ELF64_R_TYPE(r->r_info) != VARIABLE || r->r_addend || r->r_offset % sizeof(void *)) return 0;
    for (const ElfW(Phdr) *h = l->headers; h < l->headers + l->header_count; h++)
        if (h->p_type == PT_LOAD && r->r_offset - h->p_vaddr < h->p_memsz) return (h->p_flags & (PF_W | PF_X)) == PF_W;
    return 0;
}

/* A slot that leads anywhere else is left alone: another allocator's, or another tool's hook. */
static int redirect_library(const library *l, void *handle, void *context) {
    job *j = context;
    (void)handle;
    if (is_loader(l)) return 0;
    if (l->name && lies_in(l, PT_LOAD, (uintptr_t)gl_redirect)) return 0;
    imports table = imports_of(l);
    for (int part = 0; part < 2; part++)
        for (const ElfW(Rela) *r = table.first[part]; r < table.end[part]; r++) {
            int64_t type = ELF64_R_TYPE(r->r_info);
            if (type != CALL_SLOT && type != ADDRESS_SLOT && !is_function_pointer(l, r)) continue;
            void **slot = (void **)(l->base + r->r_offset), *now = __atomic_load_n(slot, __ATOMIC_RELAXED);
            const ElfW(Sym) *symbol = &table.symbols[ELF64_R_SYM(r->r_info)];
            int is_unbound = j->to_hooks && type == CALL_SLOT && symbol->st_shndx == SHN_UNDEF &&
                             lies_in(l, PT_LOAD, (uintptr_t)now);
            for (const gl_hook *h = j->hooks; h < j->hooks + j->count; h++) {
                int fits = now == (j->to_hooks ? h->real : h->hook) || (is_unbound && h->may_be_unbound);
                if (h->real && fits && !strcmp(table.names + symbol->st_name, h->name))
                    j->changed += (size_t)rewrite(l, slot, j->to_hooks ? h->hook : h->real);
            }
        }
    return 0;
}

size_t gl_redirect(const gl_hook *hooks, size_t count, int to_hooks) {
    job j = {hooks, count, 0, to_hooks};
    each_library(redirect_library, &j);
    return j.changed;
}
