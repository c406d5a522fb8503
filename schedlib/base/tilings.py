"""What a trace notes for a nest that the finishing step writes. Part of the work dir format."""

import msgspec


class AttentionTiling(msgspec.Struct, frozen=True):
    lanes: int
    tile_m: int  # queries in a strip
    tile_vectors: int  # in a row of a register tile
    block_queries: int  # a multiple of `tile_m`
    block_keys: int  # a multiple of `lanes`
    parallel: bool


class WinogradTiling(msgspec.Struct, frozen=True):
    lanes: int  # which divide the output's channels
    tile_m: int
    tile_vectors: int
    block_tiles: int  # a multiple of `tile_m`
    parallel: bool
