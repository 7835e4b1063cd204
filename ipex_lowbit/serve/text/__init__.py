"""Generates text for the routes that continue a prompt."""
