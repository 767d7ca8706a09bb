"""For a back end that reads Shardy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jaxlib.mlir import ir

from shardpass.errors import Remark
from shardpass.mlir.editing import declared_meshes
from shardpass.mlir.locations import position_of
from shardpass.pipeline import Pass
from shardpass.placement.notation.meshes import unnamed
from shardpass.stages import PerDevice
from shardpass.transforms.legalize.wrapped_form import wrapped
from shardpass.tune.evaluation import Context


@dataclass(frozen=True)
class ToWrappedForm(Pass, name="to-wrapped-form"):
    """Give a per-device module its global signature back, around one sdy.manual_computation over all axes.

    With any-signature, a port that the target's mesh cannot say becomes all devices' tiles, end to end. That is for a
    host which hands over tiles, and learns the shardings in another way.
    """

    any_signature: bool = False

    def run(self, program: Any) -> None:
        program.apply(self)
        wiring = program.target.capabilities.wiring
        meshes = [mesh for mesh in declared_meshes(program.stage).values() if mesh.axes] if wiring.mesh else []
        if any(mesh != unnamed(wiring.shape(mesh.size)) for mesh in meshes):
            message = (
                "the shardings of the signature do not fit the target's mesh, so the module declares another. "
                "A plugin gets one that fits; elsewhere, give --to-wrapped-form=any-signature and pass the tiles"
            )
            program.remarks.append(Remark(message, position_of(program.stage.operation.location), 0, "warning"))

    def apply(self, program: PerDevice, context: Context) -> ir.Module:
        wiring = context.target.capabilities.wiring
        shape = wiring.shape(program.graph.devices.size) if wiring.mesh else ()
        return wrapped(program.graph, program.ports, shape, self.any_signature)
