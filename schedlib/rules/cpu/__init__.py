"""The rules for CPUs, in the order in which they are tried."""

from schedlib.rules.cpu.attention import FusedAttention
from schedlib.rules.cpu.dense import RegisterTiles
from schedlib.rules.cpu.streaming import Elementwise, FusedRows, Plain

RULES = (FusedAttention, FusedRows, RegisterTiles, Elementwise, Plain)
