"""Repeats, samples and judges. It knows nothing of pytest."""
