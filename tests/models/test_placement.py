"""The shapes that the mesh takes with experts, and where a multislice TPU's chips go in it."""

import itertools
from dataclasses import dataclass, replace

import jax
import pytest

from opd_jax import UserError
from opd_jax.config import MeshShape
from opd_jax.models.architecture import Experts
from opd_jax.models.placement import mesh_for, mesh_shapes
from opd_jax.parallel.mesh import copies_mesh
from tests.helpers import tiny


@pytest.fixture(scope="module")
def dense(student):
    """32 wide, with 4 heads."""
    return tiny.load(student).architecture


def with_experts(architecture, total):
    return replace(architecture, experts=Experts(total, 2, True))


@pytest.mark.parametrize(
    ("given", "devices", "expected"),
    [
        ({"tensor": 1}, 8, [(1, 8, 1, 1), (1, 4, 2, 1), (1, 2, 4, 1)]),
        ({"tensor": 1, "expert": 4}, 128, [(4, 8, 4, 1)]),
        ({"expert": 4}, 8, [(1, 2, 4, 1), (1, 1, 4, 2)]),
        ({"data": 2, "fsdp": 2}, 8, [(2, 2, 1, 2), (2, 2, 2, 1)]),
        ({"data": 1, "fsdp": 2, "tensor": 1}, 8, [(1, 2, 1, 1)]),
    ],
)
def test_the_expert_axis_divides_every_models_experts(dense, given, devices, expected):
    shapes = mesh_shapes(MeshShape(**given), devices, [dense, with_experts(dense, 8), with_experts(dense, 12)])
    assert [(shape.data, shape.fsdp, shape.expert, shape.tensor) for shape in shapes] == expected


def test_an_expert_axis_that_splits_no_experts_is_refused(dense):
    for model in (dense, with_experts(dense, 6)):
        with pytest.raises(UserError, match=r"mesh\.expert=4 must divide"):
            mesh_shapes(MeshShape(expert=4), 8, [model])


@dataclass(frozen=True)
class TpuChip:
    id: int
    slice_index: int
    coords: tuple[int, int, int]  # within its slice
    core_on_chip: int = 0
    process_index: int = 0
    platform: str = "tpu"
    device_kind: str = "TPU v5"


@pytest.fixture
def two_slices(monkeypatch):
    places = itertools.product(itertools.product(range(2), repeat=3), range(2))
    chips = [TpuChip(number, index, coords) for number, (coords, index) in enumerate(places)]
    monkeypatch.setattr(jax, "devices", lambda: chips)
    monkeypatch.setattr(jax, "device_count", lambda: len(chips))


@pytest.mark.parametrize(
    ("given", "expected"), [({}, (2, 8, 1, 1)), ({"fsdp": 2, "tensor": 2}, (4, 2, 1, 2)), ({"expert": 4}, (2, 2, 4, 1))]
)
def test_only_the_data_axis_crosses_slices(dense, two_slices, given, expected):
    mesh = mesh_for([with_experts(dense, 8)], MeshShape(**given))
    assert mesh.devices.shape == expected
    assert len(set(mesh.devices.flat)) == 16
    for replica in (*mesh.devices, *copies_mesh(mesh, 4).devices):
        assert len({chip.slice_index for chip in replica.flat}) == 1


@pytest.mark.parametrize("given", [{"data": 1}, {"fsdp": 16}, {"data": 2, "fsdp": 2, "tensor": 1}])
def test_a_mesh_that_does_not_suit_the_slices_is_refused(dense, two_slices, given):
    with pytest.raises(UserError, match="2 slices"):
        mesh_for([dense], MeshShape(**given))
