"""Makes onchip one of the attention implementations of Hugging Face's transformers."""

__all__ = ["register"]


def register() -> None:
    """Lets any later model be given ``attn_implementation="onchip"``. Calling it again is harmless.

    It registers a function that makes masks as well as one that attends. With no such function,
    transformers would hand over no mask at all, and padding would be lost.
    """
    try:
        from transformers import AttentionInterface
        from transformers.masking_utils import AttentionMaskInterface
    except ImportError as error:
        raise ImportError(
            "onchip.transformers needs PyTorch and transformers 4.53 or later; "
            "pip install --upgrade torch transformers"
        ) from error

    from . import _layer, _masks

    AttentionInterface.register("onchip", _layer.attend)
    AttentionMaskInterface.register("onchip", _masks.make_mask)
