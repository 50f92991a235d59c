/* A graph's memory nodes take effect at each launch. A block that the graph also frees cancels
 * out, so only those that outlive a launch are listed. */
#include "cuda_graphs.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct node {
    struct node *next;
    uint64_t graph;
    gl_object block; /* GL_UNCOUNTED: the graph frees it */
} node;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; /* CUDA does not work in a forked child */
static node *nodes;

static void push(uint64_t graph, gl_object block) {
    node *added = malloc(sizeof *added);
    if (!added) return;
    *added = (node){nodes, graph, block};
    nodes = added;
}

/* A graph or an address of 0 matches any. Returns whether a node was removed. */
static int remove_nodes(uint64_t graph, uint64_t address) {
    int removed = 0;
    for (node **link = &nodes, *n; (n = *link);)
        if ((!graph || n->graph == graph) && (!address || n->block.key.value == address)) {
            *link = n->next;
            free(n);
            removed = 1;
        } else {
            link = &n->next;
        }
    return removed;
}

void gl_graph_allocates(uint64_t graph, gl_object block) {
    pthread_mutex_lock(&mutex);
    remove_nodes(graph, block.key.value);
    push(graph, block);
    pthread_mutex_unlock(&mutex);
    block.type = GL_UNCOUNTED; /* entered now, so that its origin is the line that asked for it */
    gl_add(block);
}

void gl_graph_frees(uint64_t graph, gl_key block) {
    if (!block.value) return;
    pthread_mutex_lock(&mutex);
    if (remove_nodes(graph, block.value)) gl_release(block);
    else push(graph, (gl_object){.key = block});
    pthread_mutex_unlock(&mutex);
}

void gl_graph_copy(uint64_t from, uint64_t to) {
    pthread_mutex_lock(&mutex);
    for (node *n = nodes; n; n = n->next)
        if (n->graph == from) push(to, n->block);
    pthread_mutex_unlock(&mutex);
}

void gl_graph_launch(uint64_t graph) {
    pthread_mutex_lock(&mutex);
    for (node *n = nodes; n; n = n->next) {
        if (n->graph != graph) continue;
        if (n->block.type == GL_UNCOUNTED) gl_release(n->block.key);
        else if (!gl_retype(n->block.key, n->block.type)) gl_add(n->block);
    }
    pthread_mutex_unlock(&mutex);
}

void gl_graph_forget(uint64_t graph) {
    pthread_mutex_lock(&mutex);
    if (graph) remove_nodes(graph, 0);
    pthread_mutex_unlock(&mutex);
}

void gl_graphs_clear(void) {
    pthread_mutex_lock(&mutex);
    remove_nodes(0, 0);
    pthread_mutex_unlock(&mutex);
}
