"""Chooses the weights to pack, calibrates, and packs them."""
