"""The errors and warnings that jaxcl gives, by whose classes you can catch or filter them."""

import inspect
import warnings

__all__ = [
    "DataWarning",
    "InputError",
    "JaxclWarning",
    "NoRoomWarning",
    "NotFiniteError",
]

_LIBRARIES = ("jaxcl.", "jax.", "optax.", "flax.")


class InputError(ValueError):
    """Raised for an argument, a setting, a file or data that jaxcl refuses."""


class NotFiniteError(FloatingPointError):
    """Raised when a loss, a weight, a score or a decomposition is NaN or infinite."""


class JaxclWarning(UserWarning):
    """Base class of jaxcl's warnings. By itself it is about a run's flags or files."""

    @classmethod
    def emit(cls, message: str) -> None:
        """Gives this warning, and attributes it to the nearest caller outside jaxcl and JAX."""
        frame, level = inspect.currentframe(), 1
        while frame and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
            frame, level = frame.f_back, level + 1
        warnings.warn(message, cls, stacklevel=level)


class NoRoomWarning(JaxclWarning):
    """A parameter is frozen, full or otherwise held back from learning. Old tasks lose nothing."""


class DataWarning(JaxclWarning):
    """Data may have been read otherwise than you meant, or in part."""
