"""The switches that every CPU family has."""

from schedlib.schedules.cpu.steps import Style
from schedlib.schedules.knobs import Knobs
from schedlib.target import Cpu

# The interest of a switch that is there to be studied, and is almost never better off.
RARELY = 0.01


def choose_style(knobs: Knobs, lanes: int, cpu: Cpu, worth_threads: bool) -> Style:
    return Style(
        lanes=lanes,
        vectorize=knobs.switch("vectorize", interest=RARELY),
        unroll=knobs.switch("unroll", interest=RARELY),
        parallel=knobs.switch("parallel", worth_threads and cpu.cores > 1, interest=0.1),
    )
