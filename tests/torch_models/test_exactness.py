"""Hostile values and sizes: each result is PyTorch's, or a clear error."""

import numpy as np
import pytest
import tvm
from torch_checks import Calls, check, normal, torch

import schedlib

F, Dim, inf, nan = torch.nn.functional, torch.export.Dim, np.inf, np.nan
pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:Some functions will be slow")]
ROWS = torch.tensor([[3, nan, 1, 2, 5, 0], [-inf] * 6, [inf] * 6, [0.7, 3, -0.0, 1e6, inf, 3]])


def test_nan_is_unequal_and_true():
    def function(x):
        return torch.where(x != x, 0.0, x), x == x, x >= x, x != 3, ~(x < 2), x.bool(), x % 0.1

    check(lambda x: (*function(x), F.softshrink(x)), ROWS)


def test_extremes_and_their_places():
    def function(x):
        pools = F.max_pool1d(x, 3, 2, 1), F.adaptive_max_pool1d(x, 4)
        masks = (x > 9e9).to(torch.uint8).argmax(1), *(x > 2).max(0), *(x > 2).min(1)
        return *pools, *masks, x.argmax(1), x.argmin(1), *F.max_pool1d(x, 2, return_indices=True)

    check(function, ROWS)


def test_sorts_take_nan_for_the_greatest_in_every_type():
    def function(x):
        small = x.nan_to_num(0, 9, -9).clamp(-9, 9)
        tops = [
            y.topk(3).values.float() for y in (x, x.bfloat16(), x.double(), small.to(torch.int8))
        ]
        return *tops, *x.sort(stable=True), *(x > 2).sort(dim=0, descending=True, stable=True)

    check(function, ROWS)


def test_16_bit_sums_neither_overflow_nor_stall():
    mean, variance = torch.tensor([1000.7, 500.9]), torch.tensor([1.0, 1e5])

    def function(x):
        stored = F.batch_norm(x[..., :2, :2] * 167, mean, variance)
        live = F.instance_norm(x.cumsum(-1))
        return F.avg_pool2d(x, 112), F.adaptive_avg_pool2d(x, 1), stored, live

    check(function, torch.full((1, 2, 112, 112), 6.0).half(), tolerance=1e-2)


def test_a_long_running_sum_does_not_drift():
    check(lambda x: x.cumsum(0) - 4400, torch.full((240000,), 440 / 24000), tolerance=1e-3)


def test_reductions_of_nothing():
    function = lambda x: ((x > 0).any(1), (x > 0).all(1), x.sum(1), x.cumsum(1))
    check(function, normal(2, 4), normal(2, 0), axes={1: Dim("n", min=0)})


def test_a_scale_that_leaves_a_size_as_it_was():
    def function(x):
        return [F.interpolate(x, None, (1.2, 2.1), mode) for mode in ("nearest", "bilinear")]

    check(function, normal(1, 2, 4, 6))


def test_an_infinity_stays_in_the_window_of_a_dilated_transposed_convolution():
    x, weights = normal(1, 4, 6, 6), normal(4, 3, 3, 2)
    x[0, 0, 3, 3] = inf
    check(lambda x: F.conv_transpose2d(x, weights, None, (1, 2), (5, 1), (0, 1), 2, 2), x)


def test_writes_by_index():
    def function(x):
        places, y = x[:2, :3].abs().long() % 3, x.clone()
        y[:, places[0, :1] - 1] = x[:, :1] * 2
        summed = x.index_put((places[0], places[1]), x[0, :3], accumulate=True)
        means = x.scatter_reduce(0, places, x, "mean", include_self=False)
        return y, summed, means, x.scatter_add(0, places, x), x.index_add(0, places[0], x[:3])

    check(function, normal(4, 5) * 3)


def test_an_integer_division_never_ends_the_process():
    least = torch.iinfo(torch.int64).min
    model = check(lambda x: (x[0] // x[1], x[0] % x[1]), torch.tensor([[7, -7], [2, -1]]))
    assert [y.tolist() for y in model(np.array([[least, 7], [-1, -2]]))] == [[least, -4], [0, -1]]
    with pytest.raises(schedlib.SchedlibError, match="divided by zero"):
        model(np.array([[7, 8], [2, 0]]))


def test_a_lazily_negated_input_keeps_its_sign():
    check(torch.relu, normal(16), torch.complex(normal(16), normal(16)).conj().imag)


def to_windows(x):
    return F.pad(x, (0, 0, 0, 4 - x.shape[0] % 4)) if x.shape[0] % 4 else x + 0


@pytest.mark.parametrize(
    ("function", "axis", "right", "refused", "message"),
    [
        (to_windows, Dim.AUTO, 7, 8, "batch % 4 != 0"),
        (lambda x: x[-2:] * 2, Dim.DYNAMIC, 2, 1, "<= batch"),
        (lambda x: x[1] * 2, Dim("n", min=2), 2, 1, "2 <= batch"),
        (lambda x: x[:8] * 2, 2 * Dim("n", min=4, max=50), 8, 4, "8 <= batch"),
        (lambda x: x.view(-1, 2, 3) * 2, Dim.DYNAMIC, 4, 1, "% 6 == 0"),
        (lambda x: x.squeeze() * 2, Dim.DYNAMIC, 2, 1, "batch != 1"),
    ],
)
def test_the_library_checks_what_the_export_assumed(function, axis, right, refused, message):
    mod = schedlib.from_torch(Calls(function), normal(10, 3), dynamic_shapes=({0: axis},))
    main = tvm.relax.VirtualMachine(schedlib.compile(mod), tvm.cpu())["main"]
    got = main(tvm.runtime.tensor(normal(right, 3).numpy())).numpy()
    np.testing.assert_array_equal(got, function(normal(right, 3)).numpy(), strict=True)
    with pytest.raises((RuntimeError, ValueError), match=message):
        main(tvm.runtime.tensor(normal(refused, 3).numpy()))


def test_a_file_keeps_its_guards_whatever_holds_the_input(tmp_path):
    class Nested(torch.nn.Module):
        def forward(self, scale, *parts):
            return F.celu(to_windows(parts[1]["rows"])) * scale, to_windows(parts[2])

    axes = {0: Dim.AUTO}
    arguments = 2, normal(1), {"rows": normal(6, 3)}, normal(5, 3)
    shapes = None, (None, {"rows": axes}, axes)
    program = torch.export.export(Nested(), arguments, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "m.pt2")
    model = schedlib.load(schedlib.compile(schedlib.from_torch(tmp_path / "m.pt2")))
    assert [len(y) for y in model(normal(1), normal(9, 3), normal(3, 3))] == [12, 4]
    for sizes in ((8, 5), (5, 8)):
        with pytest.raises(schedlib.SchedlibError, match="holds only if .* % 4 != 0"):
            model(normal(1), *(normal(size, 3) for size in sizes))
    with pytest.raises(schedlib.SchedlibError, match="% 4"):
        schedlib.from_torch(program, shapes={"parts_2": [8, 3]})


def test_an_extent_that_is_spelled_in_two_ways():
    def function(x):
        joined = torch.cat([x[:1].relu(), x])
        return joined[1:] - joined[:-1]

    def first_half(x):
        half = x[: (x.shape[0] + 1) // 2]
        return half + half.topk(2).values[:, 1:]

    check(function, normal(6, 3), normal(1, 3), axes={0: Dim.AUTO})
    check(first_half, normal(7, 3), normal(4, 3), axes={0: Dim.AUTO})


@pytest.mark.parametrize("align_corners", [False, True])
def test_a_linear_resize_keeps_an_infinity(align_corners):
    x = normal(1, 2, 5, 6)
    x[0, 0, 2, 3], x[0, 1, 1, 1], x[0, 1, 1, 2] = inf, 3e38, -3e38

    def function(x):
        images = [(x[..., 3], "linear"), (x, "bilinear"), (x[:, None], "trilinear")]
        return [F.interpolate(y, 8, None, mode, align_corners) for y, mode in images]

    check(function, x)


def test_margin_losses_pass_over_nan():
    labels = torch.tensor([[3, 0, -1, 1, 1, 1], [1, -1, 0, 0, 0, 0], [2, 2, 4, 5, -1, 0], [-1] * 6])

    def function(x):
        rows = [F.multilabel_margin_loss(y, z, reduction="none") for y, z in zip(x, labels)]
        return *rows, F.multi_margin_loss(x, labels[:, 0].abs(), 2, reduction="none")

    check(function, ROWS)


def test_a_branch_on_a_size_of_one_is_guarded_only_where_it_matters():
    axes = {0: Dim.AUTO, 1: Dim.AUTO}
    shortcut = lambda x: x.cumsum(1) if x.shape[1] > 1 else x + 0
    check(shortcut, normal(3, 4), normal(3, 1), normal(1, 1), axes=axes)
    for function, right, refused in [
        (lambda x: x * 2 if x.shape[1] > 1 else x * 3, (1, 2), (2, 1)),
        (lambda x: x * 3 if x.numel() == 1 else x * 2, (2, 1), (1, 1)),
        (lambda x: x.sum(0) + (1 if x.shape[0] == 0 else 0), (1, 1), (0, 2)),
    ]:
        model = check(function, torch.zeros(3, 4), normal(*right), axes=axes)
        with pytest.raises(schedlib.SchedlibError, match="!= [01]"):
            model(normal(*refused))


def test_a_grid_sample_reads_nothing_outside_the_image():
    x, grid = normal(1, 2, 4, 5), normal(1, 3, 6, 2)
    x[0, :, 0, 0] = torch.tensor([nan, inf])
    settings = [
        ("bilinear", "zeros", False),
        ("nearest", "border", True),
        ("bicubic", "zeros", True),
    ]
    check(lambda x: [F.grid_sample(x, grid, *each) for each in settings], x)


def test_integers_wrap_and_round_as_in_pytorch():
    def function(x):
        mean = F.avg_pool1d(x[None], 4, 3, 1, ceil_mode=True)
        return -x.to(torch.uint8), 9 ** x.to(torch.int8), (x - 4) ** (x * x - 12), mean

    check(function, torch.tensor([5, 100, 64, 0, 127, 3]))


def test_one_hot_and_bags_check_their_indices():
    table, starts = normal(5, 3), torch.tensor([0, 2, 2])

    def function(x):
        bags = [F.embedding_bag(x, table, starts, mode=mode) for mode in ("sum", "mean", "max")]
        return F.one_hot(x, 4), *bags

    model = check(
        function, torch.tensor([3, 0, 1, 1]), torch.tensor([2, 1, 0, 3, 3]), axes={0: Dim.AUTO}
    )
    for wrong in (4, -1):
        with pytest.raises(schedlib.SchedlibError, match="out of range"):
            model(np.array([0, 1, wrong]))


def test_a_transposed_convolution_refuses_infinite_weights():
    weights = torch.full((1, 1, 3), inf)
    with pytest.raises(schedlib.SchedlibError, match="not finite"):
        schedlib.from_torch(
            Calls(lambda x: F.conv_transpose1d(x, weights, None, 2)), normal(1, 1, 4)
        )


def test_a_factor_of_zero_in_an_outer_product():
    def function(x):
        return [
            torch.addr(x[:, :4], x[:, 1], x[0, :4], beta=b, alpha=a)
            for a, b in [(0, 1), (1, 0), (0, 0)]
        ]

    check(function, ROWS)
