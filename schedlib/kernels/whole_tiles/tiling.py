"""The sizes that a trace notes. They are part of the work dir format."""

from schedlib.schedules.written import Tiling


class WholeTiling(Tiling, frozen=True):
    strips: int  # in a task
    panels: int
    block_depth: int  # steps of the first summed axis
    slides: bool  # A convolution's taps share one packing of the image.
    prefetch: bool

    @property
    def tile_n(self) -> int:
        return self.tile_vectors * self.lanes
