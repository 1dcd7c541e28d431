"""Credit assignment, replay and the curriculum. Nothing here knows of torch or of any environment."""
