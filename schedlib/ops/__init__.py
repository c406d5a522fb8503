"""Operators in TE. The PFP ones also take Relax values, inside a `BlockBuilder`'s function."""

from schedlib.ops.gemm import gemm_int8, gemm_relu_add
from schedlib.ops.moments import MeanSecondMoment, MeanVariance
from schedlib.ops.pfp_activations import (
    pfp_avg_pool2d,
    pfp_flatten,
    pfp_max_pool2d,
    pfp_relu,
    pfp_sigmoid,
    pfp_to_variance,
    pfp_uncertainty,
)
from schedlib.ops.pfp_layers import pfp_conv2d, pfp_dense

__all__ = [
    "MeanSecondMoment",
    "MeanVariance",
    "gemm_int8",
    "gemm_relu_add",
    "pfp_avg_pool2d",
    "pfp_conv2d",
    "pfp_dense",
    "pfp_flatten",
    "pfp_max_pool2d",
    "pfp_relu",
    "pfp_sigmoid",
    "pfp_to_variance",
    "pfp_uncertainty",
]
