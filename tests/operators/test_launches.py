"""Each kernel is compiled once for all sizes, and a cached kernel is reused only for compatible arguments."""

from unittest import mock

import pytest
import torch

import evidence_transport as et
from evidence_transport.diagnostics.inputs import ProblemSize
from evidence_transport.diagnostics.registry import OPERATORS
from tests.support.comparison import run_forward_backward

triton = pytest.importorskip("triton")
from evidence_transport.kernels.runtime.launch import Kernel  # noqa: E402
from tests.support.compiler import compile_only  # noqa: E402

pytestmark = pytest.mark.compilation
parametrize_operators = pytest.mark.parametrize("spec", OPERATORS.values(), ids=OPERATORS)
BASE_SIZE = ProblemSize(views=3, image=(32, 48), grid=(16, 32, 16), samples=32, channels=3, rays=64, points=256)


def record_launches(call, target="sm_90"):
    launches = []
    with compile_only(target, launches.append):
        call()
    assert launches
    return launches


def iterate_leaves(value):
    if isinstance(value, tuple):
        for index, part in enumerate(value):
            yield from (((index, *path), leaf) for path, leaf in iterate_leaves(part))
    else:
        yield (), value


def assert_specialization_valid(launch):
    """Assert that the arguments of `launch` satisfy every assumption under which its kernel was compiled."""
    source = launch.kernel.src
    types = dict(iterate_leaves(tuple(source.signature.values())))
    for path, argument in iterate_leaves(launch.arguments):
        attributes = {name for name, _ in source.attrs.get(path, [])}
        if path in source.constants:
            assert source.constants[path] == argument
        elif torch.is_tensor(argument):
            assert types[path] == triton.runtime.jit.mangle_type(argument)
            assert "tt.divisibility" not in attributes or argument.data_ptr() % 16 == 0
            assert "tt.pointer_range" not in attributes or argument.untyped_storage().size() < 2**31
        elif path in types:
            assert types[path] in (["fp32"] if type(argument) is float else ["i64", *["i32"] * (argument < 2**31)])
            assert "tt.divisibility" not in attributes or argument % 16 == 0


@parametrize_operators
def test_size_change_does_not_recompile(spec):
    def get_launched_kernels(**changes):
        launches = record_launches(
            lambda: run_forward_backward(spec, spec.make_inputs(BASE_SIZE._replace(**changes)), "triton")
        )
        for launch in launches:
            assert_specialization_valid(launch)
        return [launch.kernel for launch in launches]

    expected = get_launched_kernels()
    assert get_launched_kernels(image=(17, 21), grid=(7, 3, 5), rays=37, points=301, views=2) == expected
    assert get_launched_kernels(image=(16, 16), grid=(1, 1, 1), rays=16, points=2) == expected


@parametrize_operators
@pytest.mark.parametrize("name", ["views", "grid", "samples", "channels", "rays", "points"])
def test_size_one_compiles(spec, name):
    inputs = spec.make_inputs(BASE_SIZE._replace(**{name: (1, 1, 1) if name == "grid" else 1}))
    if (spec.name, name) == ("cost_volume", "views"):  # a single view has no source view, so nothing would be launched
        inputs["sources"] = torch.full((1, 1, 1), -1)
    for launch in record_launches(lambda: run_forward_backward(spec, inputs, "triton")):
        assert_specialization_valid(launch)


def test_single_pixel_images_compile():
    for name in ("render", "cost_volume", "semi_global"):
        inputs = OPERATORS[name].make_inputs(BASE_SIZE._replace(image=(4, 4)))
        cropped_inputs = {n: inputs[n][..., :1, :1] for n in ("features", "jumps") if n in inputs}
        cropped_inputs |= {"cameras": inputs["cameras"].resized((1, 1))} if "cameras" in inputs else {}
        cropped_inputs |= (
            {"costs": inputs["costs"][:1, :1, :1, :1], "jumps": cropped_inputs["jumps"][:1]}
            if "costs" in inputs
            else {}
        )
        for launch in record_launches(lambda: run_forward_backward(OPERATORS[name], inputs | cropped_inputs, "triton")):  # noqa: B023
            assert_specialization_valid(launch)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_kernel_cache_distinguishes_tensor_views(target):
    storage, values = torch.rand(4096), torch.rand(3, 32, 2)
    large_storage = torch.empty(2**30 + 32, dtype=torch.bfloat16)  # pages are mapped only when accessed
    views = [
        storage[:96].view(3, 32),
        storage[1:97].view(3, 32),  # misaligned
        storage[:99].view(3, 33)[:, :32],  # misaligned rows
        storage[:192].view(3, 64)[:, ::2],
        storage[:96].view(3, 32).bfloat16(),
        large_storage[:96].view(3, 32),
        storage.as_strided((1, 32), (2**31, 1)),
    ]
    launches = [
        record_launches(lambda: et.composite(view, 0.1, values[: len(view)], backend="triton"), target)[0]  # noqa: B023
        for view in views * 2
    ]
    for launch in launches:
        assert_specialization_valid(launch)
    kernels = [launch.kernel for launch in launches]
    assert kernels[: len(views)] == kernels[len(views) :]
    assert len(set(kernels)) == len(views) - (target == "sm_90")  # only AMD's code depends on a storage's size
    with pytest.raises(AssertionError):
        assert_specialization_valid(launches[0]._replace(arguments=launches[1].arguments))


@pytest.mark.smoke
def test_cached_launch_matches_triton_launch():
    scores = torch.rand(300, 5)
    record_launches(lambda: et.localization_mass(scores, backend="triton"))
    with mock.patch.object(Kernel, "_compile", side_effect=AssertionError("the kernel was not cached")):
        (cached_launch,) = record_launches(lambda: et.localization_mass(scores, backend="triton"))
    assert cached_launch.grid == (3, 1, 1)
    assert record_launches(lambda: cached_launch.kernel[cached_launch.grid](*cached_launch.arguments)) == [
        cached_launch
    ]


@pytest.mark.parametrize("hook_name", ["launch_enter_hook", "launch_exit_hook"])
@pytest.mark.smoke
def test_launch_hooks_reach_triton_launcher(hook_name):
    scores, hooks, hook = torch.rand(300, 5), getattr(triton.knobs.runtime, hook_name), mock.Mock()
    (direct,) = record_launches(lambda: et.localization_mass(scores, backend="triton"))
    hooks.add(hook)
    try:
        (hooked,) = record_launches(lambda: et.localization_mass(scores, backend="triton"))
    finally:
        hooks.remove(hook)
    assert (hooked.kernel, hooked.grid) == (direct.kernel, direct.grid)
    assert hook.call_args.args[0].get()["name"] == direct.kernel.name


@pytest.mark.smoke
def test_untested_triton_uses_public_launch():
    with (
        mock.patch("evidence_transport.kernels.runtime.launch.IS_TESTED_TRITON", False),
        mock.patch.object(Kernel, "_compile", side_effect=AssertionError("the direct launch was used")),
    ):
        (launch,) = record_launches(lambda: et.localization_mass(torch.rand(300, 5), backend="triton"))
    assert launch.grid == (3, 1, 1)
    assert_specialization_valid(launch)
