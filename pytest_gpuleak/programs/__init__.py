"""The check for programs, whose steps cannot be repeated: `watch`, `steps`, `run` and `attach`."""
