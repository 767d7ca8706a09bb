"""For a back end that reads Shardy."""

from __future__ import annotations

from dataclasses import dataclass

from jaxlib.mlir import ir

from shardpass.pipeline import Pass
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

    def apply(self, program: PerDevice, context: Context) -> ir.Module:
        wiring = context.target.capabilities.wiring
        shape = wiring.shape(program.graph.devices.size) if wiring.mesh else ()
        return wrapped(program.graph, program.ports, shape, self.any_signature)
