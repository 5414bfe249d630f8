"""The device: its memory, what a request needs of it, and the neighbours on it."""
