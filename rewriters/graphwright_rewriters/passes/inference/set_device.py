from __future__ import annotations

from dataclasses import dataclass

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.graph.devices import parse_device
from graphwright_rewriters.rewriting import GraphPass, Rewriter, option


@dataclass(frozen=True)
class SetDevice(GraphPass):
    """Put every node on one device, or clear the devices that a model was trained on.

    `set_device` alone clears them, and `set_device(device="/device:CPU:0")` sets them, in function
    bodies too. The pass does not check that the device has a kernel for each op.
    """

    name = "set_device"

    device: str = option("", "The device for every node. Empty leaves the choice to the runtime.")
    if_default: bool = option(False, "Only for the nodes that have none.")

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        if parse_device(self.device) is None:
            raise InvalidInputError(
                ErrorReason.INVALID_OPTION,
                f"set_device: {self.device!r} is not a device. Write it like /device:CPU:0.",
            )
        for scope in graph.scopes():
            for node in scope:
                if node.op in ("_Arg", "_Retval") or (self.if_default and node.device):
                    continue
                if node.device != self.device:
                    rewriter.set_device(node, self.device)
                    rewriter.changed("devices set" if self.device else "devices cleared")
