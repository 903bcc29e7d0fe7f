"""Stops the tools that would take a module with an extra option for PyTorch's plain norm.

`convert_sync_batchnorm`, `fuse_conv_bn_eval` and their kind build a replacement from a module's
attributes, and cannot know its `activation` or `channel_axis`. Each needs `eps` for that, so `eps`
refuses to be read. Tools that keep the module, such as `update_bn`, do not read it.
"""

from torch import nn


class GuardsEps(nn.Module):
    """The value stays in `__dict__["eps"]`, where PyTorch's `extra_repr` and pickles have it."""

    def _extra_option(self) -> str | None:
        """Returns the option in which it differs from PyTorch's module, as the user wrote it."""
        raise NotImplementedError

    @property
    def norm_eps(self) -> float:
        """The value of `eps`, for code that knows of the extra option."""
        return self.__dict__["eps"]

    @property
    def eps(self) -> float:
        if option := self._extra_option():
            # This is no AttributeError, which `getattr(module, "eps", 1e-5)` would swallow.
            raise RuntimeError(
                f"{type(self).__name__}: a tool that reads eps to rebuild or fold this module "
                f"would drop its {option}. Build the model from plain modules, and let "
                "normkit.torch.patch or the back end fuse them afterwards. "
                "normkit.torch.SyncBatchNorm.convert_sync_batchnorm keeps an activation, "
                "and norm_eps gives the value of eps."
            )
        return self.norm_eps

    @eps.setter
    def eps(self, value: float) -> None:
        self.__dict__["eps"] = value

    def __dir__(self) -> list[str]:
        """`torch.jit.trace` and `inspect.getmembers` read every attribute that is listed."""
        names: list[str] = super().__dir__()  # type: ignore[no-untyped-call]
        return [name for name in names if name != "eps"] if self._extra_option() else names


def eps_of(module: nn.Module) -> float:
    """Returns the eps of one of normkit's modules, or of PyTorch's."""
    return module.norm_eps if isinstance(module, GuardsEps) else module.eps  # type: ignore[return-value]
