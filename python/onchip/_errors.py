"""The one exception that Python does not already have."""


class UnsupportedError(ValueError, NotImplementedError):
    """The request makes sense, but this device or release cannot honour it."""

    __module__ = "onchip"
