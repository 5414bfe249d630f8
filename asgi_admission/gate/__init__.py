"""Who runs when. No I/O and no ASGI here: time is an argument."""
