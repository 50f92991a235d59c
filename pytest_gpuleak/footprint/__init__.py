"""Memory that needs no repeat to measure: peaks, what a run keeps, and the timeline."""
