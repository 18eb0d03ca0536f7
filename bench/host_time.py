"""The host time of a call on the Triton backend, excluding the driver's launch. Requires no GPU."""

import timeit
from functools import partial

from evidence_transport.diagnostics.accuracy import compute_gradients
from evidence_transport.diagnostics.inputs import SIZES
from evidence_transport.diagnostics.registry import OPERATORS, OperatorSpec
from tests.support.compiler import compile_only


def measure_host_time(call) -> str:
    with compile_only() as launched:
        call()
    with compile_only(launched=id):
        return f"{1e6 * min(timeit.repeat(call, number=20, repeat=200)) / 20:.0f} µs, {len(launched)}"


def measure_operator_host_times(spec: OperatorSpec) -> list[str]:
    inputs = spec.make_inputs(SIZES["tiny"])
    function, positional, options = (
        partial(spec.function, backend="triton", **spec.no_validation_options),
        *spec.split_arguments(inputs),
    )
    leaves, weights = spec.make_leaves(inputs), spec(inputs, "reference")
    forward_backward = (
        measure_host_time(lambda: compute_gradients(spec, leaves, spec(leaves, "triton"), weights))
        if spec.gradients
        else ""
    )
    return [measure_host_time(partial(function, *positional, **options)), forward_backward]


def main() -> None:
    print("| operator | forward: time, launches | forward and backward |\n|---|---|---|")
    for name, spec in OPERATORS.items():
        print(f"| `{name}` |", " | ".join(measure_operator_host_times(spec)), "|")


if __name__ == "__main__":
    main()
