"""A differentiable move of rows between ranks, in two halves, so that other work can run between them."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

Arrival: TypeAlias = Callable[[], Tensor]
"""Waits for a transfer, and returns what came."""
Send: TypeAlias = Callable[[Tensor], Arrival]


def start(rows: Tensor, send: Send, send_gradient: Send) -> Arrival:
    """Autograd runs the halves in reverse, so the backward pass overlaps as the forward pass does."""
    if not (torch.is_grad_enabled() and rows.requires_grad):
        return send(rows)
    transfer = _Transfer(send, send_gradient)
    link = _Start.apply(rows, transfer)
    return lambda: _Finish.apply(link, transfer)


class _Transfer:
    def __init__(self, send: Send, send_gradient: Send) -> None:
        self.send = send
        self.send_gradient = send_gradient
        self.under_way: list[Arrival] = []


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        transfer.under_way.append(transfer.send(rows))
        return rows.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _link: Tensor) -> tuple[Tensor, None]:
        return ctx.transfer.under_way.pop()(), None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _link: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        return transfer.under_way.pop()()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.transfer.under_way.append(ctx.transfer.send_gradient(gradient))
        return gradient.new_empty(0), None
