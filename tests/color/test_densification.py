import copy
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evidence_transport import color

SELECTED = torch.tensor([False, True, False, True, False])


def make_primitives(size=4, dtype=torch.float32):
    tensors = {"means": torch.randn(5, 3), "opacities": torch.randn(5), "codes": torch.randn(5, size)}
    return torch.nn.ParameterDict(tensors).to(dtype)


def run_training_step(params, optimizers):
    params.zero_grad()
    sum(tensor.sin().sum() for tensor in params.values()).backward()
    for optimizer in optimizers:
        optimizer.step()


@given(selected=st.lists(st.booleans(), min_size=5, max_size=5).map(torch.tensor))
def test_children_match_parent_color_with_zero_spread(model, selected):
    params, dirs = make_primitives(model.code_size, torch.float64), torch.randn(7, 1, 3).double()
    before = params["codes"]
    spread = {"means": 0.1, "codes": model.perturbation(before[selected], 0)}
    lineage = color.split(params, [], selected, spread=spread)
    torch.testing.assert_close(model(params["codes"], dirs), model(before, dirs)[:, lineage.source])
    jump = color.color_jump(model, before, params["codes"], lineage, dirs)
    assert jump.shape == (2, selected.sum()) and not jump.any()


def test_color_jump_is_linear_in_spread(model):
    initial_params, dirs = make_primitives(model.code_size, torch.float64), torch.randn(7, 5, 3).double()
    before, jumps = initial_params["codes"], []
    noise = model.perturbation(before[SELECTED], 1.0)
    for eps in (1e-4, 2e-4):
        params = copy.deepcopy(initial_params)
        lineage = color.clone(params, [], SELECTED, spread={"codes": eps * noise})
        torch.testing.assert_close(params["codes"][lineage.children].mean(0), before[SELECTED])
        jumps.append(color.color_jump(model, before, params["codes"], lineage, dirs))
    expected = (model(before[3] - 2e-4 * noise[1], dirs[:, 3]) - model(before[3], dirs[:, 3])).abs().max()
    assert expected > 0 and jumps[1][1, 1].item() == pytest.approx(expected.item())
    torch.testing.assert_close(jumps[1], 2 * jumps[0], rtol=0.01, atol=0)


def test_perturbation_is_zero_on_bias():
    noise = color.ColorDecoder(4).perturbation(torch.ones(500, 7), 0.2)
    assert noise[:, :4].std().item() == pytest.approx(0.2, 0.1) and not noise[:, 4:].any()


def test_split_applies_shift_and_spread():
    params = {"x": torch.arange(5.0), "label": torch.arange(5)}
    lineage = color.split(params, [], SELECTED, shift={"x": 10}, spread={"x": torch.tensor([0.25, 0.5])})
    assert params["x"].tolist() == [0, 11.25, 2, 13.5, 4, 10.75, 12.5]
    assert params["label"].tolist() == lineage.source.tolist() == [0, 1, 2, 3, 4, 1, 3]
    assert lineage.children.tolist() == [[1, 3], [5, 6]]


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("per_parameter", [False, True], ids=["shared optimizer", "separate optimizers"])
@pytest.mark.parametrize(
    "optimizer_class", [partial(torch.optim.Adam, amsgrad=True), partial(torch.optim.SGD, momentum=0.9)]
)
def test_clone_inherits_gradient_and_optimizer_state(optimizer_class, per_parameter, steps):
    def create_and_train(params):
        groups = [[tensor] for tensor in params.values()] if per_parameter else [params.values()]
        optimizers = [optimizer_class(group, lr=0.1) for group in groups]
        for _ in range(steps):
            run_training_step(params, optimizers)
        return params, optimizers

    initial_params = make_primitives()
    (baseline, baseline_optimizers), (params, optimizers) = (
        create_and_train(copy.deepcopy(initial_params)),
        create_and_train(initial_params),
    )
    lineage = color.clone(
        params, dict(zip(params, optimizers, strict=True)) if per_parameter else optimizers[0], SELECTED
    )
    for optimizer in optimizers + baseline_optimizers:
        optimizer.step()  # with the inherited gradient
        optimizer.load_state_dict(optimizer.state_dict())
    run_training_step(params, optimizers)
    run_training_step(baseline, baseline_optimizers)
    for name in params:
        torch.testing.assert_close(params[name], baseline[name][lineage.source])


def test_clone_inherits_sparse_gradient():
    params = {"codes": torch.randn(5, 2, requires_grad=True)}
    optimizer = torch.optim.SparseAdam(list(params.values()))
    torch.nn.functional.embedding(torch.tensor([1]), params["codes"], sparse=True).sum().backward()
    optimizer.step()
    color.clone(params, optimizer, SELECTED)
    before = params["codes"].detach().clone()
    optimizer.step()
    assert (params["codes"] != before).all(1).nonzero().flatten().tolist() == [1, 5]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"selected": SELECTED[:4]}, "selected has 4 primitives"),
        ({"spread": {"colour": 1.0}}, "has the key 'colour'"),
        ({"spread": {"codes": torch.ones(5, 4)}}, r"broadcast to \[2, 4\]"),
        ({"shift": {"means": torch.ones(2)}}, r"broadcast to \[2, 3\]"),
        ({"optimizers": torch.optim.SGD([torch.ones(1)])}, "none of the optimizers"),
    ],
)
def test_invalid_arguments_raise_without_modifying_params(overrides, message):
    params = make_primitives()
    optimizer, before = torch.optim.Adam(params.values()), list(params.values())
    with pytest.raises(ValueError, match=message):
        color.split(**{"params": params, "optimizers": optimizer, "selected": SELECTED} | overrides)
    assert all(
        a is b is c for a, b, c in zip(before, params.values(), optimizer.param_groups[0]["params"], strict=True)
    )
