"""This rank's accelerator, and the ways for a step to reach past PyTorch's operators to it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.tensor import DTensor

from onerank._torch.overrides import Overrides, class_called_as


def current_device() -> torch.device | None:
    """Without starting CUDA."""
    if torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", 0) if torch.cuda.is_available() else None


def current_index() -> int:
    """All of `current_device` that can change."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def override_addresses(
    overrides: Overrides, asked: Callable[[str], None], exported: Callable[[str], None], messages: dict[int, str]
) -> None:
    """A fake tensor has no memory. `asked` may let a caller have address 0, as PyTorch's own checks expect.

    A storage whose id is in `messages` raises that instead.
    """

    def address(_: Any) -> int:
        asked("data_ptr()")
        return 0

    def storage_address(storage: torch.UntypedStorage) -> int:
        if storage._cdata in messages:
            raise RuntimeError(messages[storage._cdata])
        return address(storage) if storage.device.type == "meta" else stock_address(storage)

    for kind in (FakeTensor, DTensor):
        for name in filter(dir(kind).__contains__, ("data_ptr", "const_data_ptr")):
            overrides.method(kind, name, address)
    stock_address = overrides.method(torch.UntypedStorage, "data_ptr", storage_address)
    overrides.method(FakeTensor, "__dlpack__", lambda *_, **__: exported("DLPack"))
    overrides.method(FakeTensor, "__dlpack_device__", lambda _: exported("DLPack"))
    overrides.attribute(
        FakeTensor, "__cuda_array_interface__", property(lambda _: exported("the CUDA array interface"))
    )


@contextlib.contextmanager
def comparing_addresses() -> Iterator[None]:
    """Within it a storage's `data_ptr()` gives something that can only be compared with another's."""

    @dataclasses.dataclass(frozen=True)
    class Address:
        storage: int

    with Overrides() as overrides:
        overrides.method(torch.UntypedStorage, "data_ptr", lambda storage: Address(storage._cdata))
        yield


def override_pinning(
    overrides: Overrides, pin: Callable[[torch.Tensor], torch.Tensor], is_pinned: Callable[[], Any]
) -> None:
    overrides.method(FakeTensor, "pin_memory", lambda tensor, *_, **__: pin(tensor))
    overrides.method(FakeTensor, "is_pinned", lambda *_, **__: is_pinned())


def override_fused_updates(overrides: Overrides, update: Callable[..., bool]) -> None:
    """`update(operator, lists, options)` says whether it has taken over a fused optimizer's kernel."""

    def replace(name: str) -> None:
        def call(*lists: Any, **options: Any) -> None:
            packet = getattr(torch.ops.aten, name)
            if not update(packet.tensor_lr if torch.is_tensor(options["lr"]) else packet.default, lists, options):
                original(*lists, **options)

        original = overrides.method(torch, name, call)

    for name in ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"):
        replace(name)


def override_stream_classes(
    overrides: Overrides,
    new_stream: Callable[[type], Any],
    new_event: Callable[[type], Any],
    unseen: Callable[..., Any],
) -> None:
    """Have `new_stream(kind)` and `new_event(kind)` make instances, and call `unseen` on any use of a real one."""
    for name, new in (("Stream", new_stream), ("Event", new_event)):
        of_cuda, generic = getattr(torch.cuda, name), getattr(torch, name)
        overrides.function(of_cuda, "__new__", lambda kind, *_, new=new, **__: new(kind))
        constructor = overrides.switch(lambda *_, new=new, kind=generic, **__: new(kind), generic)
        overrides.attribute(torch, name, class_called_as(generic, constructor))
        for method in filter(
            vars(of_cuda).__contains__, ("record", "synchronize", "wait", "wait_event", "wait_stream")
        ):
            overrides.method(of_cuda, method, unseen)


def override_placeholders(
    overrides: Overrides, hollow_out: Callable[..., torch.Tensor], messages: dict[int, str]
) -> None:
    """For tensors that are set onto a null storage. `messages` gets the error that each raises, by its storage's id."""

    def set_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if len(args) == 4 and isinstance(args[0], torch.UntypedStorage) and args[0].device.type != "meta":
            try:
                vars(torch._C.StorageBase)["data_ptr"](args[0])
            except RuntimeError:  # PyTorch gives no address that is null
                return hollow_out(tensor, *args[2:])
        return stock_set(tensor, *args, **kwargs)

    stock_set = overrides.method(FakeTensor, "set_", set_)
    if hasattr(torch._C, name := "_set_storage_data_ptr_access_error_msg"):
        overrides.method(torch._C, name, messages.__setitem__)
