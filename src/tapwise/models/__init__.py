"""Loading, encoding, the prefix tree, the forward passes and sampling."""
