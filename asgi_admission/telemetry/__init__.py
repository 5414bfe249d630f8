"""The log, its totals and the status: their schemas, and the log's writer and reader."""
