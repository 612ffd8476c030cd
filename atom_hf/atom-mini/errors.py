"""The error raised for input that cannot be used."""


class AtomError(ValueError):
    """A mistake in a file, setting or checkpoint. The message names the cause and the mend."""
