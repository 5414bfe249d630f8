"""One request, from its first byte to its log line."""
