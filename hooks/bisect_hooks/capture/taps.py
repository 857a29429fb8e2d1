"""`tap`, and the span of time in which it listens."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from bisect_hooks.capture import pieces
from bisect_hooks.capture.pieces import Catch, Piece, Point
from bisect_hooks.core.errors import Refusal

T = TypeVar("T")
_turn = threading.Lock()


def tap(
    name: str,
    x: T,
    layer: Any = None,
    *,
    positions: Any = None,
    sharded: Sequence[Any] | None = None,
    format: str | None = None,
) -> T:
    """Offer a JAX, torch or numpy array to whoever records, and return it. With nobody there, it does nothing.

    `x` is [batch, position, ...] or [position, channel]. `layer` and `positions` may be traced. `positions` is for
    rows that are neither the whole sequence nor its newest token, with -1 for padding. Inside `shard_map`,
    `sharded` is the PartitionSpec of `x`. `format` names a narrower format than the array's, if one made it.
    """
    if pieces.current is not None:
        caller = sys._getframe(1)
        point = Point(name, f"{caller.f_code.co_filename}:{caller.f_lineno}", format)
        send(point, x, layer, positions, sharded)
    return x


def send(
    point: Point, x: Any, layer: Any = None, positions: Any = None, sharded: Sequence[Any] | None = None
) -> None:
    catch = pieces.current
    if catch is None or catch.thread != threading.get_ident():
        return
    if not hasattr(x, "shape"):
        raise Refusal(f"tap({point.name!r}) needs an array, and got a {type(x).__name__}.")
    pieces.order.setdefault(point.name, len(pieces.order))
    jax = sys.modules.get("jax")
    if jax and any(isinstance(value, jax.core.Tracer) for value in (x, layer, positions)):
        from bisect_hooks.capture.traced import stage

        stage(point, x, layer, positions, sharded or ())
        return
    if pieces.is_torch(x) and not x.is_cpu:
        pieces.note_torch_device(catch, x)
    elif jax and isinstance(x, jax.Array):
        from bisect_hooks.capture.traced import note_device

        note_device(catch)
    places = None if positions is None else pieces.whole_numbers(positions)
    catch.pieces.append(Piece(point, None if layer is None else int(layer), pieces.to_host(x), places))


@contextlib.contextmanager
def listening(hooks: object = None) -> Iterator[Catch]:
    """Catch this thread's taps; other threads wait their turn. `hooks` tells one way of hooking from another."""
    if pieces.current is not None and pieces.current.thread == threading.get_ident():
        raise Refusal("A step is already being recorded in this thread. End it before the next begins.")
    with _turn, contextlib.ExitStack() as stack:
        catch = pieces.current = Catch()
        stack.callback(setattr, pieces, "current", None)
        if "jax" in sys.modules:
            from bisect_hooks.capture.traced import compiled_with_taps

            stack.enter_context(compiled_with_taps(hooks))
        yield catch
