"""Turns verl's, UI-S1's and tapwise's checkpoints into plain Hugging Face folders. Importing it loads no torch."""
