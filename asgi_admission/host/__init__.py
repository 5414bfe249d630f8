"""What living in someone's process takes: Starlette's layers, anyio, threads and signals."""
