"""The record of a request, and the log that it goes to."""
