"""Every private name of PyTorch's that normkit uses, and what happens if one goes.

A name is private if it starts with an underscore. Most have a public, slower way beside them.
Elsewhere, only a subclass of one of PyTorch's modules uses such a name, on `self`.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., object])

NAMES: list[tuple[str, str]] = []
"""This lists each module and path that `_find` has looked up, so that tests can hide them."""


def _find(module: str, path: str) -> Any:
    """Returns the object at this dotted path in the module, or None if this PyTorch lacks it."""
    NAMES.append((module, path))
    try:
        found: Any = importlib.import_module(module)
    except ImportError:
        return None
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


# Calls.

TensorGuards = _find("torch", "_C._dynamo.guards.TensorGuards")
"""This class compares tensors with earlier ones in one call. If it is None, Python does so."""

empty_strided_cpu: Callable[..., Tensor] = _find(
    "torch", "_C._dynamo.guards._empty_strided_cpu"
) or (lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"))
"""Inductor's allocator skips the dispatcher, and so takes a third of the time."""

current_stream: Callable[[int], int] = _find("torch", "_C._cuda_getCurrentRawStream") or (
    lambda index: torch.cuda.current_stream(index).cuda_stream
)
may_autocast: Callable[[], bool] = _find("torch", "_C._is_any_autocast_enabled") or (lambda: True)
is_tracing: Callable[[], bool] = _find("torch", "_C._is_tracing") or torch.jit.is_tracing
_function_base = _find("torch", "_C._FunctionBase.apply")


def fast_apply(
    function: type[torch.autograd.Function],
) -> Callable[..., Tensor | tuple[Tensor, ...]]:
    """Returns the function's `apply` without its search for torch.func's wrappers (5 µs a call)."""
    if _function_base is None:
        return function.apply
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def _can_address(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except NotImplementedError:
        return False
    return True


has_storage: Callable[[Tensor], bool] = _find("torch", "_C._has_storage") or _can_address
is_zero_tensor: Callable[[Tensor], bool] = _find("torch", "Tensor._is_zerotensor") or (
    lambda tensor: not tensor.data_ptr() and tensor.untyped_storage().nbytes() > 0
)
_disable_dynamo = _find("torch", "_disable_dynamo") or torch.compiler.disable


def disable_compiler(function: _Function) -> _Function:
    return _disable_dynamo(function)


def may_have_compiled() -> bool:
    """Returns whether Dynamo has been imported. If it is renamed, it traces `recompute()`."""
    return "torch._dynamo" in sys.modules


_set_strategy, _Strategy, _Action = (
    _find("torch", f"_C._dynamo.eval_frame.{name}")
    for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
)


def untraced(function: _Function) -> _Function:
    """Keeps Dynamo from capturing a function that autograd calls, and all that it calls in turn.

    Dynamo meets such a function if a compiled one calls `backward()`. A mark on the code costs a
    call nothing, and imports nothing. Without it, each call asks whether Dynamo has been imported.
    """
    if _set_strategy and _Strategy and _Action:
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.SKIP))
        return function
    disabled = functools.cache(lambda: disable_compiler(function))

    @functools.wraps(function)
    def wrapper(*arguments: object) -> object:
        return (disabled() if may_have_compiled() else function)(*arguments)

    return cast(_Function, wrapper)


def constant(function: _Function) -> _Function:
    """Marks a function whose result Dynamo may take for a constant.

    `torch.compiler.assume_constant_result` would import Dynamo. If the mark goes, graphs break.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


_has_kernel = _find("torch", "_C._dispatch_has_kernel_for_dispatch_key")
AUTOCAST_KEYS = {"cpu": "CPU", "cuda": "CUDA", "mps": "MPS", "xpu": "XPU", "mtia": "MTIA"}


@constant
def autocast_widens(operators: tuple[str, ...], device: str) -> bool:
    """Returns whether autocast has a rule for one of these operators.

    For all the operators that norms use, such a rule means float32.
    """
    if not _has_kernel or device not in AUTOCAST_KEYS:
        if device == "cpu":
            return "avg_pool3d" in operators
        return any(name != "batch_norm" for name in operators)
    key = f"Autocast{AUTOCAST_KEYS[device]}"
    return any(_has_kernel(f"aten::{name}", key) for name in operators)


def inductor(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[object],
    mode: str,
    options: Mapping[str, Any],
) -> Callable[..., object]:
    """Compiles a captured graph with Inductor. The public way has to capture it again."""
    if (wrapper := _find("torch", "_TorchCompileInductorWrapper")) is None:
        return (
            torch.compile(graph, options=dict(options))
            if options
            else torch.compile(graph, mode=mode)
        )
    return wrapper(mode, dict(options), None)(graph, example_inputs)


def is_buffer(placeholder: torch.fx.Node) -> bool:
    """Returns whether this input of a captured graph is a module's buffer.

    If Dynamo's marks go, no buffer is frozen.
    """
    is_static = "_dynamo_static_input_type" in placeholder.meta.get("tensor_dict", {})
    return is_static and "_buffers_" in str(placeholder.target)


def is_gathered_by_fsdp(placeholder: torch.fx.Node) -> bool:
    """Returns whether this input may be a parameter that FSDP refills without a trace.

    If Dynamo's mark goes, no weight is frozen.
    """
    source = getattr(placeholder, "_dynamo_source", None)
    is_fsdp_module = getattr(getattr(source, "guard_source", None), "is_fsdp_module", None)
    return is_fsdp_module is None or bool(is_fsdp_module())


class _OneDnn:
    """The operators behind Inductor's freezing. If one is missing, the public convolution runs."""

    def __init__(self) -> None:
        names = "_reorder_convolution_weight", "_convolution_pointwise", "_convolution_pointwise_"
        pack, convolve, convolve_into = (_find("torch", f"ops.mkldnn.{name}") for name in names)
        self.pack: Callable[..., Tensor] = pack
        self.convolve: Any = getattr(convolve, "default", None)
        self.convolve_and_add: Any = getattr(convolve, "binary", None)
        self.convolve_into: Any = getattr(convolve_into, "binary", None)
        self.address_of: Callable[[Tensor], int] = _find("torch", "ops.mkldnn.data_ptr")
        self.bytes_in: Callable[[Tensor], int] = _find("torch", "ops.mkldnn._nbytes")
        self.is_complete = None not in vars(self).values() and torch.backends.mkldnn.is_available()
        self._has_bfloat16 = _find("torch", "ops.mkldnn._is_mkldnn_bf16_supported")

    def computes_in(self, dtype: torch.dtype) -> bool:
        """Returns whether oneDNN takes the dtype. It can be held to an older instruction set."""
        if dtype == torch.bfloat16:
            return self._has_bfloat16 is not None and bool(self._has_bfloat16())
        return dtype == torch.float32


onednn = _OneDnn()
may_have_amx: Callable[[], bool] = _find("torch", "cpu._is_amx_tile_supported") or (lambda: True)


CHECKPOINT_NODE, CHECKPOINT_CONTEXT = "tag_activation_checkpoint", "_checkpoint_context_fn"
"""These mark a checkpointed region in a captured graph, and a selective one's policy.

If the first goes, PyTorch runs the region its own way. If the second does, all of it is recomputed.
"""

python_dispatcher = _find("torch", "_C._EnablePythonDispatcher") or contextlib.nullcontext
"""Without this context, some operators fix their symbolic sizes, and each size needs a graph."""

ATEN_WEIGHT_NORM, ATEN_FROZEN_BATCH_NORM = "_weight_norm", "_native_batch_norm_legit_no_training"
ATEN_CAST, ATEN_ASSERT_FORM = "_to_copy", "_assert_tensor_metadata"
ATEN_NEAREST_EXACT = "_upsample_nearest_exact"
"""These name operators in an exported graph. One that has another name is not fused."""


# Modes.


class _Untransformable(torch.autograd.Function):
    """A function without `setup_context`, which torch.func refuses and so gives itself away."""

    forward = staticmethod(lambda ctx: None)


def _refuses_a_function() -> bool:
    try:
        if not torch.compiler.is_compiling():
            _Untransformable.apply()
    except RuntimeError:
        return True
    return False


is_transformed: Callable[[], bool] = (
    _find("torch", "_C._are_functorch_transforms_active") or _refuses_a_function
)
_knows_level = _find("torch.autograd.forward_ad", "_current_level") is not None


def is_dual(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def has_tangents(tensors: Iterable[object]) -> bool:
    """Returns whether forward-mode differentiation may have given these tensors tangents."""
    if _knows_level:
        return forward_ad._current_level >= 0
    return any(isinstance(t, Tensor) and is_dual(t) for t in tensors)


_mode_count = _find("torch", "_C._len_torch_dispatch_stack")
_mode_stack = _find("torch.utils._python_dispatch", "_get_current_dispatch_mode_stack")
DispatchMode = _find("torch.utils._python_dispatch", "TorchDispatchMode") or object
"""Without this class, `patch` cannot see what a hand-written norm computes, and leaves it."""
may_have_modes: Callable[[], int] = _mode_count or (lambda: True)


# Without one of these two, or `DispatchMode`, the back end knows no effects and fuses nothing.
FakeTensorMode = _find("torch._subclasses.fake_tensor", "FakeTensorMode")
_SchemaInfo = _find("torch", "_C._SchemaInfo")


COPYING_OPERATORS, CASTING_OPERATORS = ("clone", "_to_copy"), ("to", "type_as", "_to_copy")
"""These are the names under which a dispatch mode sees a copy, and a change of dtype."""


def runs_other_code(home: str) -> bool:
    """Returns whether a function from this module of PyTorch's may run code that is not its own."""
    return any(word in home for word in ("ops", "_dynamo", "distributed"))


def written_by(operator: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """Returns the arguments that an ATen call changes. Batch norm's depend on `training`."""
    names = [argument.name for argument in operator._schema.arguments]
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    schema = _SchemaInfo(operator._schema)
    schema.add_argument_values({n: flag for n, flag in given.items() if isinstance(flag, bool)})
    # The operators that only update running statistics have no such flag, and do not declare it.
    undeclared = ("running_mean", "running_var") if "_stats" in operator._schema.name else ()
    return [each for name, each in given.items() if schema.is_mutable(name) or name in undeclared]


def modes_take_custom_operators() -> bool:
    """Returns whether the active dispatch modes should see a call as a custom operator.

    Those of selective checkpointing should. If nobody can tell, a custom operator is right under
    any mode.
    """
    if not (_mode_count and _mode_stack):
        return True
    return all(type(mode).__module__ == "torch.utils.checkpoint" for mode in _mode_stack())


_knows_profiler = _find("torch.autograd.profiler", "_is_profiler_enabled") is not None


def may_profile() -> bool:
    return torch.autograd.profiler._is_profiler_enabled if _knows_profiler else True


# Autograd.

_top_hooks = _find("torch", "_C._autograd._top_saved_tensors_default_hooks")
_knows_views = None not in (_find("torch", "Tensor._version"), _find("torch", "Tensor._base"))
_storage_users = _find("torch", "_C._storage_Use_Count")

SavedTensorHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


def saved_tensor_hooks() -> SavedTensorHooks | None:
    """Returns the innermost pair of hooks for saved tensors, if there is one.

    If PyTorch does not tell, `recompute()` keeps everything, and says so.
    """
    return _top_hooks(False) if _top_hooks else None


_will_execute = _find("torch", "_C._will_engine_execute_node")


def _is_wanted(node: Any) -> bool:
    try:
        return bool(_will_execute(node))
    except RuntimeError:  # It refuses a leaf whose gradient `autograd.grad` returns.
        return True


def wanted_gradients(ctx: Any, tensors: int) -> Sequence[bool]:
    """Returns whether this backward pass needs each gradient. The last inputs are the tensors.

    If PyTorch does not tell, `autograd.grad` computes unused gradients.
    """
    flags = ctx.needs_input_grad[-tensors:]
    if _will_execute is None:
        return list(flags)
    nodes = (node for node, _ in ctx.next_functions)
    return [flag and _is_wanted(node) for flag, node in zip(flags, nodes, strict=True)]


version: Callable[[Tensor], int | None] = (
    attrgetter("_version") if _knows_views else lambda tensor: None
)
"""This gives a tensor's count of changes in place, or None if PyTorch does not tell."""


def base(tensor: Tensor) -> Tensor | None:
    """Returns the tensor that this one is a view of, or itself. None means that nobody can tell."""
    if not _knows_views:
        return None
    return tensor if tensor._base is None else tensor._base


def has_tensors(storage: torch.UntypedStorage) -> bool:
    """Returns whether any tensor still uses this storage.

    If PyTorch does not tell, `recompute()` misses a write through `.data` to what has been saved
    already.
    """
    return bool(_storage_users) and _storage_users(storage._cdata) > 1


# Each row undoes a view of a whole tensor, from what the view's autograd node has saved.
_UNDO: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "PermuteBackward0": lambda node, view: view.movedim(
        tuple(range(view.ndim)), tuple(map(_signed, node._saved_dims))
    ),
    "TransposeBackward0": lambda node, view: view.transpose(
        _signed(node._saved_dim0), _signed(node._saved_dim1)
    ),
    "ViewBackward0": lambda node, view: view.view(node._saved_self_sym_sizes),
}


def _signed(axis: int) -> int:
    """Restores the sign of a negative axis, which a node shows as an unsigned 64-bit number."""
    return axis - 2**64 if axis >= 2**63 else axis


def undo_view(node: Any, view: Tensor) -> Tensor | None:
    """Returns `view` as it was before the operation of this autograd node.

    The result is None for an unknown node, or strides that do not allow it. `recompute()` then
    keeps a cast of such a view.
    """
    try:
        return _UNDO[node.name()](node, view)
    except (KeyError, AttributeError, RuntimeError):
        return None


def is_cast(node: Any) -> bool:
    """Returns whether `Tensor.to` made this autograd node. Otherwise `recompute()` keeps casts."""
    return bool(node.name() == "ToCopyBackward0")


# Modules.

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_global_hooks = [_find("torch.nn.modules.module", f"_global{name}") for name in _HOOKS]
_call_impl = _find("torch.nn", "Module._call_impl")
_knows_hooks = None not in (*_global_hooks, _call_impl) and set(_HOOKS) <= set(vars(nn.Module()))


def is_watched(module: nn.Module) -> bool:
    """Returns whether calling the module may do anything but run its `forward`."""
    return not _knows_hooks or bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or type(module).__call__ is not nn.Module.__call__
        or type(module)._call_impl is not _call_impl
        or getattr(module, "_compiled_call_impl", None) is not None
        or any(_global_hooks)
    )


_STOCK_NORMS = {nn.GroupNorm, nn.LayerNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d}


def tensors_of(norm: nn.Module, names: Sequence[str]) -> Sequence[Any]:
    """Returns these parameters and buffers of a norm module.

    `getattr` reaches each only after a failed lookup, and the failures cost as much as a small
    kernel. So PyTorch's own classes, which define no such attribute, are read directly.
    """
    if type(norm) in _STOCK_NORMS:
        own = norm.__dict__
        try:
            attributes = {**own["_buffers"], **own["_parameters"], **own}
            return [attributes[name] for name in names]
        except KeyError:
            pass
    return [getattr(norm, name) for name in names]


def pre_hooks(module: nn.Module) -> Sequence[object]:
    """Returns the module's forward pre-hooks. If they are hidden, `patch` converts none of them."""
    return list(vars(module).get("_forward_pre_hooks", {}).values())


REPLICATE = "_replicate_for_data_parallel"
"""DataParallel copies a module by this method. If it goes, an attribute so named does no harm."""

fused_weight_norm = _find("torch", "_weight_norm") or (
    lambda v, g, dim: v * (g / torch.norm_except_dim(v, 2, dim))
)

captured_pad = _find("torch", "_C._nn.pad") or nn.functional.pad
"""Dynamo records this function in the place of `F.pad`."""


def _parametrization(name: str, apply: Callable[[nn.Module], nn.Module]) -> Any:
    """Returns a parametrization's class, by its name or else from a module that has one."""
    if found := _find("torch.nn.utils.parametrizations", name):
        return found
    return type(apply(nn.Linear(1, 1, device="meta")).parametrizations.weight[0])  # type: ignore[union-attr, index]


WeightNorm = _parametrization("_WeightNorm", nn.utils.parametrizations.weight_norm)
SpectralNorm = _parametrization("_SpectralNorm", nn.utils.parametrizations.spectral_norm)
# These have private names, and public subclasses.
if TYPE_CHECKING:
    BatchNorm = nn.modules.batchnorm._BatchNorm
    InstanceNorm = nn.modules.instancenorm._InstanceNorm
    NormBase = nn.modules.batchnorm._NormBase
    ConvTranspose = nn.modules.conv._ConvTransposeNd
else:
    BatchNorm = nn.BatchNorm1d.__base__
    InstanceNorm = nn.InstanceNorm1d.__base__
    NormBase = BatchNorm.__base__
    ConvTranspose = nn.ConvTranspose1d.__base__
check_sync_input = _find("torch.nn", "SyncBatchNorm._check_input_dim") or (lambda self, input: None)
"""This checks the input's rank. Without it, batch norm's own check refuses too few dimensions."""
_checks_rank = _find("torch.nn", "BatchNorm1d._check_input_dim") is not None
_tells_rank = _find("torch.nn", "InstanceNorm1d._get_no_batch_dim") is not None
_UNBATCHED_RANKS = {nn.InstanceNorm1d: 2, nn.InstanceNorm2d: 3, nn.InstanceNorm3d: 4}


def check_rank(norm: NormBase, input: Tensor) -> None:
    """Raises a batch or instance norm module's own error for an input of another rank."""
    if _checks_rank:
        norm._check_input_dim(input)


def unbatched_rank(norm: Any) -> int:
    """Returns the rank of an input that an instance norm module takes for a single sample."""
    if _tells_rank:
        return norm._get_no_batch_dim()
    return next(rank for cls, rank in _UNBATCHED_RANKS.items() if isinstance(norm, cls))


NORM_METHODS = "forward", "_apply_instance_norm", "_handle_no_batch_input"
"""These hold a norm module's arithmetic. `patch` passes over any that PyTorch's class lacks."""
