"""What a command raises to end with a message."""


class CommandError(Exception):
    """Its message names the cause. The status is 2 for bad input, and 1 for finding nothing."""

    def __init__(self, message: str, exit_status: int = 2) -> None:
        super().__init__(message)
        self.exit_status = exit_status
