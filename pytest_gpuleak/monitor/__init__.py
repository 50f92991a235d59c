"""Watching one process by time, from a thread of ours. docs/programs.md has the rule in words."""
