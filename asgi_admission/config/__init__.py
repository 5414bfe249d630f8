"""The settings: their names and units, their sources, and the classes and routes that they name."""
