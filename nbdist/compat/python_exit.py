"""Runs Python's exit handlers in a process whose main thread is not going to return."""

import atexit


def run_exit_handlers() -> None:
    """Run the handlers now, the latest to be registered first."""
    atexit._run_exitfuncs()
