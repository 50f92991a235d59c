"""One check: repeating a test, waiting for its growth to stop, and judging what goes on."""
