"""After a conviction: where the leak was allocated, and what holds it."""

from pytest_gpuleak.explain.tracing import Suspect, explain

__all__ = ["Suspect", "explain"]
