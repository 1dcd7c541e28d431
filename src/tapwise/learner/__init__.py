"""Losses and the optimiser. The learner knows nothing of phones."""
