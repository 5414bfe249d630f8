"""One small protocol (`base`), and an adapter for each engine. None imports its engine."""
