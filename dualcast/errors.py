"""Errors that a user can act on. The command line prints each as one line, with no traceback."""


class DualcastError(Exception):
    """Base of every error that dualcast raises on purpose."""


class InputError(DualcastError, ValueError):
    """A file, a series or an option cannot be used as given."""


class CheckpointError(DualcastError):
    """A saved model, or the backbone that it needs, cannot be loaded."""


class BackendError(DualcastError):
    """A back end or an optional package was asked for and is missing."""
