"""The errors that commands report without a traceback."""


class InputError(ValueError):
    """Invalid input or settings. The message names the cause."""


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise torch's allocation failures. Only on CUDA do they have their own type, `torch.OutOfMemoryError`."""
    return type(error).__name__ == "OutOfMemoryError" or any(
        text in str(error) for text in ("out of memory", "can't allocate memory")
    )
