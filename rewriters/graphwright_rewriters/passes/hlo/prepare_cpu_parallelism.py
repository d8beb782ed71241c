from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from graphwright_rewriters.hlo import Module
from graphwright_rewriters.options import Options
from graphwright_rewriters.passes.hlo._assign import assign_partitions
from graphwright_rewriters.passes.hlo._chains import outline_entry
from graphwright_rewriters.passes.hlo._roots import copy_roots
from graphwright_rewriters.rewriting import HloPass, Log, option
from graphwright_rewriters.support.container import usable_cores
from graphwright_rewriters.targets import Feature


@dataclass(frozen=True)
class PrepareCpuParallelism(HloPass):
    """Split heavy HLO instructions across cores, and outline the rest into calls.

    1. **Assign.** An instruction costs `flops + 2 x transcendentals + 10 x bytes accessed`, and
       gets one task for each 100,000 of that, up to `max_parallelism`. Where the cost is unknown,
       it gets one for each 256 KiB of output. The tasks become partitions of its outer dimensions,
       recorded in `backend_config` in place of any that were there. This covers the entry, loop
       bodies, branches and calls, and only the opcodes that XLA's CPU backend can split.
    2. **Outline.** In the entry computation, each split instruction and each chain of other
       instructions moves to a computation named `pp_<first instruction>`. What has side effects,
       talks to other devices or is unknown stays in place. A chain of bitcasts starts with a copy.
    3. **Copy roots.** A root that only forwards another instruction's buffer is copied, or rebuilt
       if it is a tuple. Custom and in-place fusions are left alone.

    A second run changes nothing. The pass helps where XLA's own task assigner is off, or where the
    machine that compiles is not the one that runs; otherwise expect the speed of stock XLA.

    It follows XLA's former `ParallelizationPreparation` pass, but splits what today's XLA splits,
    falls back on output size for one instruction rather than the whole module, and copies only for
    chains that are all bitcasts. It is tested by running modules from JAX and TensorFlow on XLA.
    """

    name = "prepare_cpu_parallelism"
    requires = Feature.CPU

    max_parallelism: int = option(
        0, "The cores of the machine that will run the module. 0 is the client's own.", minimum=0
    )

    def for_request(self, options: Options) -> Self:
        cores = self.max_parallelism or options.client_cores or usable_cores()
        return replace(self, max_parallelism=cores)

    def run(self, module: Module, log: Log) -> None:
        assign_partitions(module, self.max_parallelism, log)
        outline_entry(module, log)
        copy_roots(module, log)
