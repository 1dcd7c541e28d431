"""For people who run UI-S1 or verl: their command lines and their checkpoints."""
