"""Binds live layers and models to their descriptions, notices when they change, and falls back to the stock code."""
