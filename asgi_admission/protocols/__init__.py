"""Bytes to facts, and refusals to bytes. No I/O here."""
