"""How much runs, learnt from what happens. No I/O, and time is an argument."""
