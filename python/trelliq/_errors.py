"""The exceptions. The bindings raise these in place of the C++ ones of the same names."""


class Error(Exception):
    """The base of everything Trelliq raises. Messages say what failed and what to do."""

    # Tracebacks and pickles give the public name.
    __module__ = "trelliq"


class CheckpointError(Error):
    """A model folder is missing, damaged, incomplete or of a kind that Trelliq doesn't run."""

    __module__ = "trelliq"


class HubError(Error):
    """A model can't be fetched from the Hugging Face Hub."""

    __module__ = "trelliq"


class ArgumentError(Error, ValueError):
    """An option, a prompt or a message is invalid."""

    __module__ = "trelliq"


class ContextError(ArgumentError):
    """A prompt doesn't fit in the context."""

    __module__ = "trelliq"


class OutOfMemoryError(Error):
    """The device has too little free memory."""

    __module__ = "trelliq"


class WriteError(Error):
    """A file could not be written, as on a full disk."""

    __module__ = "trelliq"


class DeviceError(Error):
    """The device is absent, unsupported by this build, or has failed."""

    __module__ = "trelliq"
