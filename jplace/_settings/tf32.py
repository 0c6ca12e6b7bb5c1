"""The two TF32 switches."""

from jax import lax

from jplace._settings.state import configure, value_of
from jplace._settings.table import parse_switch


def get_allow_tf32_cublas() -> bool:
    """Whether float32 matrix products may use TF32, which is faster and less precise.

    Returns:
      The setting `allow_tf32_cublas`, which starts on.
    """
    return bool(value_of("allow_tf32_cublas"))


def get_allow_tf32_cudnn() -> bool:
    """Whether float32 convolutions may use TF32, which is faster and less precise.

    Returns:
      The setting `allow_tf32_cudnn`, which starts on.
    """
    return bool(value_of("allow_tf32_cudnn"))


def set_allow_tf32_cublas(on: bool) -> None:
    """Lets float32 matrix products use TF32, or not, in the whole process and at any time.

    Off sets `jax_default_matmul_precision` to "highest", which JAX applies to convolutions too.
    Once both switches are on again, that option has its earlier value.

    Args:
      on: a bool, 0 or 1, or a text such as "false".

    Raises:
      SettingsError: `on` is neither on nor off.

    Example:
      >>> jplace.set_allow_tf32_cublas(False)
      >>> jax.config.jax_default_matmul_precision
      'highest'
      >>> jplace.configure(allow_tf32_cublas=None)  # Back to the default.
    """
    configure(allow_tf32_cublas=parse_switch(on, "allow_tf32_cublas"))


def set_allow_tf32_cudnn(on: bool) -> None:
    """Lets float32 convolutions use TF32, or not, in the whole process and at any time.

    Off sets `jax_default_matmul_precision` to "highest", which JAX applies to products too.
    Once both switches are on again, that option has its earlier value.

    Args:
      on: a bool, 0 or 1, or a text such as "false".

    Raises:
      SettingsError: `on` is neither on nor off.

    Example:
      >>> jplace.set_allow_tf32_cudnn(False)
      >>> jax.config.jax_default_matmul_precision
      'highest'
      >>> jplace.configure(allow_tf32_cudnn=None)  # Back to the default.
    """
    configure(allow_tf32_cudnn=parse_switch(on, "allow_tf32_cudnn"))


def matmul_precision() -> lax.Precision:
    """The `precision=` for a matrix product that follows `allow_tf32_cublas` alone.

    Returns:
      `jax.lax.Precision.DEFAULT` if that switch is on, and else `HIGHEST`.

    Example:
      >>> float(jnp.matmul(jnp.ones(4), jnp.ones(4), precision=jplace.matmul_precision()))
      4.0
    """
    return lax.Precision.DEFAULT if get_allow_tf32_cublas() else lax.Precision.HIGHEST


def conv_precision() -> lax.Precision:
    """The `precision=` for a convolution that follows `allow_tf32_cudnn` alone.

    Returns:
      `jax.lax.Precision.DEFAULT` if that switch is on, and else `HIGHEST`.

    Example:
      >>> print(jplace.conv_precision())
      DEFAULT
    """
    return lax.Precision.DEFAULT if get_allow_tf32_cudnn() else lax.Precision.HIGHEST
