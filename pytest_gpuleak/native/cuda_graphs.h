/* What each CUDA graph allocates and frees when it is launched. */
#ifndef GPULEAK_CUDA_GRAPHS_H
#define GPULEAK_CUDA_GRAPHS_H

#include "ledger.h"

void gl_graph_allocates(uint64_t graph, gl_object block);
void gl_graph_frees(uint64_t graph, gl_key block);
/* For an executable graph, and for a parent that takes in a child. */
void gl_graph_copy(uint64_t from, uint64_t to);
void gl_graph_launch(uint64_t graph);
void gl_graph_forget(uint64_t graph);
void gl_graphs_clear(void);

#endif
