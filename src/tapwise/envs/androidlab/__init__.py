"""AndroidLab, from the user's checkout."""
