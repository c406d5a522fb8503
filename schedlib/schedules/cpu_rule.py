"""The switches that every CPU rule has."""

import math
from dataclasses import replace
from functools import cached_property

from schedlib.schedules.rule import Rule, View, knob, switch
from schedlib.schedules.steps import Style
from schedlib.target.cpu import Cpu, cpu_of


class CpuRule(Rule[View]):
    vectorize, unroll = switch(), switch()

    @cached_property
    def cpu(self) -> Cpu:
        return cpu_of(self.knobs.target)

    def cycles_per_waking(self) -> float:
        """The work that there would be to share, each time that threads are woken."""
        raise NotImplementedError

    @property
    def may_be_long(self) -> bool:
        """Whether only a call can tell, so that the rule's style must be `alone_if_short`."""
        return False

    def alone_if_short(self, style: Style, guessed_stores: int) -> Style:
        share = self.cpu.chip.wake_cycles / self.cycles_per_waking()
        return replace(style, fewest_stores=math.ceil(guessed_stores * share))

    @knob(bool, interest=0.1)
    def parallel(self) -> bool:
        is_long = self.may_be_long or self.cycles_per_waking() > self.cpu.chip.wake_cycles
        return self.cpu.cores > 1 and is_long

    def style(self, lanes: int) -> Style:
        return Style(lanes, self.vectorize, self.unroll, self.parallel)
