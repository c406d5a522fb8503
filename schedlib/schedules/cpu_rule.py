"""The switches that every CPU rule has."""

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

    @knob(bool, interest=0.1)
    def parallel(self) -> bool:
        return self.cpu.cores > 1 and self.cycles_per_waking() > self.cpu.chip.wake_cycles

    def style(self, lanes: int) -> Style:
        return Style(lanes, self.vectorize, self.unroll, self.parallel)
