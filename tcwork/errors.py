"""The errors that users see. A library's refusal is not one of them: it is a measurement."""


class TcworkError(Exception):
    """A problem whose message says all that the user needs; shown without a traceback."""


class BadInput(TcworkError, ValueError):
    """A field, value or file that tcwork cannot accept."""


class NoGpu(TcworkError):
    """The user's own code was not run, for want of a GPU."""


class MissingPackage(TcworkError):
    """This kind of experiment cannot run here; the others can."""


def message_for(error: BaseException) -> str:
    """Ours speak for themselves; any other needs its type."""
    return str(error) if isinstance(error, TcworkError) else f"{type(error).__name__}: {error}"
