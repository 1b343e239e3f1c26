"""The exceptions that Python does not already have."""


class UnsupportedError(ValueError, NotImplementedError):
    """The request makes sense, but this device or release cannot honour it."""

    __module__ = "onchip"


class WrappedTensorError(TypeError):
    """A tensor has no memory that onchip can read. PyTorch's dispatcher may still unwrap it."""
