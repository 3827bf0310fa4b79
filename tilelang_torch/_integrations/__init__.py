"""The ways in which code that was written for something else reaches our operators."""
