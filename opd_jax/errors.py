"""The exceptions that commands turn into a message."""


class UserError(ValueError):
    """Bad input. The message names the cause and the fix; commands print it without a traceback."""


class MeaninglessError(UserError):
    """Each setting is valid, but not together. A sweep lists such cells and passes over them."""


class SharedError(UserError):
    """All hosts raise it together, so they can still work together, as to save a checkpoint."""


class DivergedError(SharedError):
    """A model's weights, outputs or gradients are not finite."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, on all hosts together."""

    def __init__(self, signal_number: int):
        self.signal_number = signal_number
