"""The errors that every layer shares. Their text is written for the user, and stands alone."""


class NbdistError(Exception):
    """Something went wrong that the message explains without a traceback."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of a traceback through our own code."""
        return f"{type(self).__name__}: {self}".splitlines()


class UsageError(NbdistError, ValueError):
    """An argument makes no sense, or a call came at the wrong time."""


class FleetError(NbdistError):
    """The fleet could not be started, or is not whole."""


class TransferError(NbdistError):
    """A value or a file could not travel."""


class ProtocolError(NbdistError):
    """The other end sent something that the protocol does not allow."""
