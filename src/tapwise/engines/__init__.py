"""Samplers for the model in training: in this process, or on vLLM or SGLang servers."""
