"""`PrivateTrainer`: the Hugging Face Trainer, with DP-SGD in place of its backward pass."""

try:
    import accelerate  # noqa: F401
    import opacus  # noqa: F401
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f"batchrules.transformers needs {error.name}. "
        "Install the extra: pip install 'batchrules[transformers]'"
    ) from error

from batchrules.transformers._trainer import PrivateTrainer

__all__ = ["PrivateTrainer"]
