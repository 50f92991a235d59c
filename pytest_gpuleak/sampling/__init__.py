"""Taking samples of the meters, and telling what a series of samples shows."""
