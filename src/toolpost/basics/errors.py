"""The exceptions that callers see."""


class ToolpostError(Exception):
    """The base of every error that toolpost raises on purpose."""


class UsageError(ToolpostError, ValueError):
    """A declaration, an argument or a configuration file is wrong."""


class NotFoundError(ToolpostError, LookupError):
    """There is no such run or call, or it belongs to someone else."""


class ConflictError(ToolpostError, RuntimeError):
    """The run or call is in a state that does not allow this."""


class ForbiddenError(ToolpostError):
    """This person may not make this decision."""


class StoreError(ToolpostError):
    """The journal cannot be read or written."""


class UpstreamError(ToolpostError):
    """A server that tools come from cannot be reached."""


class ToolError(Exception):
    """Raised by a tool or a hook: nothing happened, and the model may read why.

    `note` is for staff and the audit. The model and the customer never see it.
    """

    def __init__(self, message: str, note: str = "") -> None:
        super().__init__(message)
        self.note = str(note)
