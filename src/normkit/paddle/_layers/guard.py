"""Stops the tools that would take a layer with an extra option for Paddle's plain norm.

`convert_sync_batchnorm` and its kind build a replacement from a layer's attributes, and cannot know
its `activation` or `channel_axis`. Each needs `_epsilon` for that, so reading it raises an error.
"""

import copy

from paddle import nn

from normkit._core.activations import Choice


class GuardsEpsilon(nn.Layer):
    """A layer whose `_epsilon` is guarded. The value stays in `__dict__`, where pickles have it."""

    # A layer that `patch` has converted has neither attribute of its own.
    _activation: Choice = None
    _channel_axis: int | None = None

    def _extra_option(self) -> str | None:
        """Returns the setting that makes this layer differ from Paddle's, as the user wrote it."""
        if self._activation is not None:
            return f"activation={self._activation!r}"
        return None if self._channel_axis in (None, -1) else f"channel_axis={self._channel_axis}"

    @property
    def _norm_epsilon(self) -> float:
        """Returns `_epsilon` unguarded, for code that knows of the extra option."""
        return self.__dict__["_epsilon"]

    @property
    def _epsilon(self) -> float:
        if option := self._extra_option():
            # `getattr` with a default would swallow an AttributeError.
            raise RuntimeError(
                f"{type(self).__name__}: a tool that reads _epsilon to rebuild or fold this layer "
                f"would drop its {option}. Build the model from plain layers, and call "
                "normkit.paddle.patch afterwards."
            )
        return self._norm_epsilon

    @_epsilon.setter
    def _epsilon(self, value: float) -> None:
        self.__dict__["_epsilon"] = value

    def __dir__(self) -> list[str]:
        """Hides a guarded `_epsilon`, since `inspect.getmembers` reads every listed attribute."""
        names = super().__dir__()
        return [name for name in names if name != "_epsilon"] if self._extra_option() else names

    def extra_repr(self) -> str:
        plain = copy.copy(self)  # Paddle's method reads `_epsilon`.
        plain._activation = plain._channel_axis = None
        text = super(GuardsEpsilon, plain).extra_repr()
        return f"{text}, activation={self._activation}" if self._activation else text
