"""Every public name of nerfacc 0.5.3 exists in `compat.nerfacc`, with the same signature."""

import importlib
import inspect
import pkgutil

from evidence_transport.compat import nerfacc

ADDED_PARAMETERS = {"rendering": ["expected_depths"]}
ADDED_PARAMETERS |= {
    f"{kind}clusive_{operation}": ["indices"] for kind in ("in", "ex") for operation in ("sum", "prod")
}


def iterate_public_members(upstream_parent, compat_parent, module):
    for name, upstream in vars(upstream_parent).items():
        if not name.startswith("_") and callable(upstream) and upstream.__module__ == module:
            yield name, upstream, getattr(compat_parent, name)
            if inspect.isclass(upstream):
                yield from iterate_public_members(upstream, getattr(compat_parent, name), module)


def list_parameters(function):
    return [(p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()]


def test_exports_match_upstream(upstream_nerfacc):
    assert set(nerfacc.__all__) == {*upstream_nerfacc.__all__, "distortion", "accumulate_along_rays_"}
    assert nerfacc.__version__ == upstream_nerfacc.__version__


def test_signatures_match_upstream(upstream_nerfacc):
    modules = [
        info.name for info in pkgutil.walk_packages(upstream_nerfacc.__path__, "nerfacc.") if "cuda" not in info.name
    ]
    checked_names = set()
    for module in modules:
        module_pair = map(importlib.import_module, (module, f"evidence_transport.compat.{module}"))
        for name, upstream, compat in iterate_public_members(*module_pair, module):
            count = len(list_parameters(upstream))
            assert list_parameters(compat)[:count] == list_parameters(upstream), name
            assert [added for added, *_ in list_parameters(compat)[count:]] == ADDED_PARAMETERS.get(name, [])
            checked_names.add(name)
    assert checked_names > {*upstream_nerfacc.__all__, "sampling", "mark_invisible_cells"} - {"__version__"}
