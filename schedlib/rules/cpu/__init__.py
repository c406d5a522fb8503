"""The rules for CPUs, in the order in which they are tried."""

from typing import Any

from schedlib.rules.cpu.attention import FusedAttention
from schedlib.rules.cpu.dense import RegisterTiles
from schedlib.rules.cpu.streaming import Elementwise, FusedRows, Plain
from schedlib.rules.cpu.winograd import WinogradBlocks
from schedlib.rules.cpu.written import WrittenNest

WHOLE_FUNCTION_RULES: tuple[type[WrittenNest[Any]], ...] = (FusedAttention, WinogradBlocks)
RULES = (FusedRows, RegisterTiles, Elementwise, Plain)
