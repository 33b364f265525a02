"""The errors that samebits raises. Each message says what happened and what to do."""


class SamebitsError(Exception):
    """The root of all our errors."""


class SamebitsWarning(UserWarning):
    """The root of all our warnings."""


class UsageError(SamebitsError):
    """An argument, the command line, the configuration or the folder cannot be used as given."""


class FormatError(SamebitsError):
    """A stored file is not what it should be, or is of a newer format."""


class PickledObjectError(FormatError):
    """A checkpoint holds an object that could only be read by running code."""


class UnsupportedValueError(SamebitsError, TypeError):
    """A value has no fingerprint."""


class NoDataError(UnsupportedValueError):
    """A tensor has a shape but no memory."""


class ShardError(SamebitsError, ValueError):
    """Shards do not make up one whole tensor."""


class StoreBusyError(UsageError):
    """Another check holds the store or the working directory."""


class PinRefusedError(UsageError):
    """The system does not allow a pin."""


class StoppedError(SamebitsError):
    """No more runs may be made. The message is a clause that says why."""


class PinWarning(SamebitsWarning):
    """A pin did not take effect."""


class CheckpointError(SamebitsError, RuntimeError):
    """A checkpoint could not be saved or restored."""


class DamagedCheckpointError(CheckpointError):
    """What is stored is not what was saved."""


class CheckpointMismatchError(CheckpointError):
    """A checkpoint is sound, but has other keys, shapes or dtypes than the job."""


class CheckpointWarning(SamebitsWarning):
    """A restore passed over a damaged checkpoint, or will not be exact."""


class ParallelError(SamebitsError, RuntimeError):
    """A step of InvariantDataParallel could not be made, or would have given other bits on other ranks."""


class AuditError(ParallelError):
    """Ranks got other bits for the same work. `ranks` are those that were outvoted; it is empty if none was."""

    def __init__(self, message: str, step: int = 0, ranks: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.step, self.ranks = step, ranks


class ParallelWarning(SamebitsWarning):
    """The ranks are not of one kind."""
