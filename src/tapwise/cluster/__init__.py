"""Places devices and learner processes on Ray."""
