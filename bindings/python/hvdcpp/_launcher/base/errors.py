"""The errors that keep a job from starting, and how hvdrun prints a line of its own."""

import sys


class LaunchError(Exception):
    """Its message is one line for the user, with the cause and the way out."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class UsageError(LaunchError):
    """The command line, or a file that it names, is wrong."""

    def __init__(self, message: str) -> None:
        super().__init__(message, exit_code=2)


def say(message: str) -> None:
    print(f"hvdrun: {message}", file=sys.stderr, flush=True)
