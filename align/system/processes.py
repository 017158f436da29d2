"""Sums and gathers across the processes that torchrun or `accelerate launch` started. On one process they do nothing.

Every process runs the same program on the same data, and takes the same decisions. Only the costly work is shared out,
and its small results are gathered, so every statistic is global. Every process must make the same calls here.
"""

import atexit
import gc
import os
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import accumulate
from typing import Any, ParamSpec, TypeVar

from align.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


def count() -> int:
    return int(os.environ.get("WORLD_SIZE") or 1)


def rank() -> int:
    return int(os.environ.get("RANK") or 0) if count() > 1 else 0


def on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1) if count() > 1 else 1


def is_main() -> bool:
    """Return whether this is the process that writes and prints."""
    return rank() == 0


def join() -> Any:
    """Meet the other processes, once. Returns Accelerate's state."""
    import torch.distributed.nn  # imported later, its default arguments would keep the group's threads alive at exit
    from accelerate import PartialState

    atexit.unregister(_leave)
    atexit.register(_leave)
    if not torch.cuda.is_available():
        return PartialState(cpu=True)  # unless it is told, Accelerate leaves each process to train alone
    return PartialState(backend="cuda:nccl,cpu:gloo")  # so that Python's objects do not travel through the GPUs


def _leave() -> None:
    """A process that exits with the group's threads still running can abort."""
    import torch.distributed

    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
        gc.collect()  # sharded layers refer to themselves, and to the group


def _distributed() -> Any:
    import torch.distributed

    if not torch.distributed.is_initialized():
        join()
    return torch.distributed


def gather(value: Item) -> list[Item]:
    """Return every process's value, in order. Tensors in it should be on the CPU."""
    values = [value] * count()
    if count() > 1:
        _distributed().all_gather_object(values, value)
    return values


def add_up(tensor: Any) -> Any:
    """Sum the tensor over the processes, in place."""
    if count() > 1:
        _distributed().all_reduce(tensor)
    return tensor


def share(costs: Sequence[float]) -> slice:
    """Return this process's slice of some items, such that each process gets about the same cost. It may be empty."""
    middles = [end - cost / 2 for end, cost in zip(accumulate(costs), costs, strict=True)]
    start, stop = (bisect_left(middles, sum(costs) * place / count()) for place in (rank(), rank() + 1))
    return slice(start, stop if rank() + 1 < count() else len(costs))


def spread(work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]) -> list[Result]:
    """Run `work` on each process's share of the items, and join the results."""
    own = items[share([1] * len(items))]
    outcomes: list[Any] = gather(_attempt(work, own) if own else [])
    return [result for outcome in outcomes for result in _unless_failed(outcome)]


def on_main(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run only on the main process. The others wait, and get its result or its `UserError`."""

    @wraps(function)
    def shared(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if count() == 1:
            return function(*arguments, **keywords)
        outcome = [_attempt(function, *arguments, **keywords) if is_main() else None]
        _distributed().broadcast_object_list(outcome)
        return _unless_failed(outcome[0])

    return shared


def is_lost_contact(error: BaseException) -> bool:
    return count() > 1 and any(
        word in f"{type(error).__name__} {error}".lower() for word in ("gloo", "nccl", "distnetwork")
    )


def _attempt(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    try:
        return function(*arguments, **keywords)
    except UserError as error:
        return error


def _unless_failed(outcome: Any) -> Any:
    if isinstance(outcome, UserError):
        raise outcome
    return outcome
