"""Turns ops.yaml and backward.yaml into C++, Python bindings, stubs and a reference page."""
