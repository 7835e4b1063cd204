"""Plain PyTorch on any device: the reference, and the base of the XPU back end."""
