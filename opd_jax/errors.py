"""The exceptions that commands turn into a message, and which of them are worth another try."""

_WRONG_PATH = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)


class UserError(ValueError):
    """Bad input. The message names the cause and the fix; commands print it without a traceback."""


class TemporaryError(UserError):
    """A server, a lock or storage was not to be had. The same command may work later."""


class MeaninglessError(UserError):
    """Each setting is valid, but not together. A sweep lists such cells and passes over them."""


class SharedError(UserError):
    """All hosts raise it together, so they can still work together, as to save a checkpoint."""


class SharedTemporaryError(SharedError, TemporaryError):
    pass


class DivergedError(SharedError):
    """A model's weights, outputs or gradients are not finite."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, on all hosts together."""

    def __init__(self, signal_number: int):
        self.signal_number = signal_number


# Exit statuses. The second is also argparse's, and the scripts in launch/ do not retry it.
FAILED, USER_ERROR = 1, 2


def is_temporary(error: BaseException) -> bool:
    """Whether the same command may work later. So may one that crashed, since a lost host looks like that."""
    if isinstance(error, TemporaryError):
        return True
    if not isinstance(error, UserError):
        return not isinstance(error, _WRONG_PATH)
    match cause := error.__cause__:
        case UserError() | ConnectionError() | TimeoutError() | OSError(errno=int()):  # a parser's has no number
            return is_temporary(cause)
    return False
