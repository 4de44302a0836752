"""A reader as torch trains it."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from dualcast.model.head import Head
from dualcast.model.reader import CONTEXT, SPANS, Reader, item_signals, shapes_of


class ReaderOutput(NamedTuple):
    signals: Tensor
    """[forecast, span, 2]"""
    alone: Tensor
    """[item, span, 2]: the signal that each item would give by itself."""


class ReaderNetwork(Head):
    gate: Tensor

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(inputs, floor=0.01)
        shapes = shapes_of(inputs, hidden)
        self.direction = nn.Parameter(torch.zeros(shapes["direction"]))
        self.topics = nn.Parameter(0.3 * torch.randn(shapes["topics"]))
        self.context = nn.Linear(CONTEXT, hidden)
        self.outputs = nn.Parameter(torch.zeros(shapes["outputs"]))
        self.register_buffer("gate", torch.zeros(shapes["gate"]))

    @classmethod
    def of(cls, reader: Reader) -> Self:
        with torch.random.fork_rng(devices=[]):
            network = cls(*reader.weights["topics"].shape[::-1])
        network.load_state_dict({name: torch.tensor(values) for name, values in reader.weights.items()})
        return network

    def saved(self) -> Reader:
        return Reader({name: values.half().cpu().numpy() for name, values in self.state_dict().items()})

    def forward(self, states: Tensor, context: Tensor, owners: Tensor, cases: Tensor) -> ReaderOutput:
        """States [item, input] and context [item, CONTEXT]; each item's forecast; each forecast's case."""
        weights = self.state_dict(keep_vars=True)
        alone, interest = item_signals(torch, torch.erf, weights, states.float(), context, cases[owners])
        attention = interest / interest.new_zeros(len(cases)).index_add(0, owners, interest)[owners]
        signals = alone.new_zeros(len(cases), SPANS, 2).index_add(0, owners, attention[:, None, None] * alone)
        return ReaderOutput(signals, alone)
