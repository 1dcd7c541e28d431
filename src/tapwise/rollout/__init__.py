"""The episode loop, and many of them at once."""
