"""The settings: their names, their units and the routes that they name."""
