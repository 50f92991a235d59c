"""Measuring inside the children of `multiprocessing`."""
