"""After a conviction: where the leak was allocated, and what holds it."""

from pytest_gpuleak.explain.tracing import Rounds, Suspect, explain

__all__ = ["Rounds", "Suspect", "explain"]
