"""What can go wrong."""


class Error(RuntimeError):
    """A call failed. The message names the cause."""


class OutOfMemoryError(Error, MemoryError):
    """No route makes room for the request. The message says what would help."""
