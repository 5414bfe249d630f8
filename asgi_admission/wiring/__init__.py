"""Checks the settings, and puts the parts together."""
