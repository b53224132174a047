"""The error of a call that other ranks, or a fault, kept from finishing."""

from nbdist.errors import NbdistError


class GroupError(NbdistError, RuntimeError):
    """A collective, send or recv was cut short, or did not match the other ranks' calls."""
