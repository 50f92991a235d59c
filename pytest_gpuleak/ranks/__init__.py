"""Jobs of several ranks: finding the others, agreeing with them, and joining their results."""
