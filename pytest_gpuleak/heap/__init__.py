"""Heap snapshots and traced runs: what holds the growth, and where it was allocated."""
