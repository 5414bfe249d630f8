"""This process: its threads, its signals and its fellow workers."""
