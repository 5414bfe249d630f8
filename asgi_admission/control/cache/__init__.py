"""Keeps conversations in the engine's prefix cache. `holds.py` decides; the others tell it."""
