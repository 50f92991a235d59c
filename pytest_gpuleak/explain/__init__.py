"""Evidence about growth: what survived a run, where it was allocated, and what holds it."""
