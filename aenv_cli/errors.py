"""The one error tree. Only the edges turn an error into an exit code or an HTTP status."""

from typing import ClassVar

from aenv_cli.causes import BLAME, Blame

_CALLERS = {
    *("invalid_input", "limit_exceeded", "unauthorized", "forbidden"),
    *("not_found", "conflict", "incompatible", "unsupported", "quota_exceeded"),
}


class AenvError(Exception):
    """A failure, with one line and a hint for a user, and a `cause` and a `blame` for a program."""

    # Both travel in the API's error body, from which the client raises the same class again.
    code: ClassVar[str] = "internal"
    status: ClassVar[int] = 500
    # The cause of a class's errors where nothing more is known, if that is not its code.
    usual_cause: ClassVar[str] = ""
    # Where it has cut off a command that a client waited for: the ID that `attach` takes, and the output.
    process_id = ""
    stdout = b""
    stderr = b""

    def __init__(
        self, message: str, *, hint: str | None = None, cause: str | None = None, blame: Blame | None = None
    ) -> None:
        """`blame` is for a cause that comes from a newer node, and that this release may not know."""
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.cause = cause or self.usual_cause or self.code
        self._blame = blame

    @property
    def blame(self) -> Blame:
        return self._blame or BLAME.get(self.cause) or ("caller" if self.code in _CALLERS else "host")


class InvalidInput(AenvError):
    code, status = "invalid_input", 400


class LimitExceeded(AenvError):
    """The input passes a stated limit, which the message names."""

    code, status = "limit_exceeded", 413


class QuotaExceeded(AenvError):
    """A project runs or stores as much as the operator allows it."""

    code, status = "quota_exceeded", 429


class Unauthorized(AenvError):
    code, status = "unauthorized", 401


class Forbidden(AenvError):
    code, status = "forbidden", 403


class NotFound(AenvError):
    code, status = "not_found", 404


class Conflict(AenvError):
    """The object exists, but its name or state rules the request out."""

    code, status = "conflict", 409


class Incompatible(Conflict):
    """Stored data comes from another VMM, CPU or a newer format."""

    code = "incompatible"


class GuestUnresponsive(Conflict):
    """The guest's agent is gone, silent or speaks nonsense."""

    code = "sandbox_snapshot_guest_agent_unresponsive"
    usual_cause = "guest_unresponsive"


class CorruptData(AenvError):
    """Bytes do not match their digest, checksum or format."""

    code, status = "corrupt_data", 422


class RemoteError(AenvError):
    """A registry or a store cannot be reached, or refuses us."""

    code, status = "remote_error", 424


class MissingDependency(AenvError):
    code, status = "missing_dependency", 424


class Unsupported(AenvError):
    code, status = "unsupported", 501


class Busy(AenvError):
    """There is no capacity now; the same request may succeed later."""

    code, status = "busy", 503


class NodeStopping(Busy):
    """The node has not acted on the request, and will not."""

    code = "node_stopping"


class NoSpace(AenvError):
    code, status = "no_space", 507


def error_class(code: str) -> type[AenvError]:
    """Return the class of this module that an API error's `error_code` stands for."""
    classes = (item for item in globals().values() if isinstance(item, type) and issubclass(item, AenvError))
    return next((item for item in classes if item.code == code), AenvError)
