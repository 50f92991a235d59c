"""One sentence of advice for each well-known mistake. docs/fixing.md has more on each."""

from __future__ import annotations

import re

from pytest_gpuleak.heap.holder import Holder

_BY_ID = {
    r"_(forward|backward)(_pre)?_hooks": "Register the hook once, or call remove() on its handle.",
    r"^matplotlib\.": "Call plt.close(figure) when the figure is done with.",
    r"^logging\..*handlers$": "Add the handler once, or call removeHandler() afterwards.",
    r"(mock_calls|call_args_list|method_calls)": "Call reset_mock(), or make a new mock.",
    r"^atexit$": "Register the handler once, or call atexit.unregister().",
    r"^jax(lib)?\.": "Jit a function once and reuse it, with the same shapes and static arguments.",
    r"^torch\._(dynamo|inductor)\.": "Compile once and reuse it, or call torch.compiler.reset().",
}


def of(holder: Holder) -> str | None:
    if not holder.is_container:
        return None
    if holder.has_a_graph:
        return "Add loss.detach() or loss.item() instead, since a tensor keeps its autograd graph."
    if holder.keeps_graphs:
        return "Store tensor.detach() or tensor.item(), since a tensor keeps its autograd graph."
    if holder.has_views:
        return "Store a copy, by .clone() or .copy(), since a view keeps its whole array."
    if holder.noun == "lru_cache" and not holder.limit:
        return "Give the cache a maxsize; on a method it keeps every self, so use cached_property."
    return next((words for pattern, words in _BY_ID.items() if re.search(pattern, holder.id)), None)
