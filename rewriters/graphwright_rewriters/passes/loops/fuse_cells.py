from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from graphwright_rewriters.analysis.frames import after_control_flow
from graphwright_rewriters.graph import Graph, Node, Scope, Tensor
from graphwright_rewriters.graph.traits import ADD_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.graph.walk import in_order, reach
from graphwright_rewriters.passes.loops._base import RARE_ATTR, editable_loops
from graphwright_rewriters.passes.loops._blocks import TOO_MANY_ROWS, Blocks, most_rows
from graphwright_rewriters.passes.loops._cells import Cell, CellFinder
from graphwright_rewriters.passes.loops._sequences import replace_with_block
from graphwright_rewriters.passes.serving._base import ServingPass, runs_on_cpu
from graphwright_rewriters.rewriting import Builder, DeclinedError, Facts, New, Rewriter, Value
from graphwright_rewriters.rewriting.functions import branch
from graphwright_rewriters.targets import Feature

# The kernels lay their weights out anew in each step, which is too slow for more.
_MAX_WEIGHTS = 1 << 17
_TOO_WIDE = "a cell this wide is quicker as separate ops"


class FuseCells(ServingPass):
    """Run the cells of LSTMs and GRUs as TensorFlow's block kernels.

    A cell is known by its arithmetic, so it may come from Keras, from TensorFlow 1 or from your own
    code, with its gates in any order, and with peepholes.

    - A loop that only runs an LSTM over a sequence becomes one `BlockLSTMV2`. It may be masked,
      reversed, stateful or limited by each row's length.
    - So do the steps of an unrolled LSTM, and a cell in a loop that does more.
    - A GRU's cell becomes a `GRUBlockCell` if it resets its state before the product. Keras's
      default, `reset_after=True`, has no such kernel.

    The kernels are slower on a large state. So where the batch is open, the separate ops of an LSTM
    stay behind a branch, for requests whose batch times its width is over 2,048. Its weights are
    then stored in both layouts. The pass leaves cells of over 131,072 weights, and cells with other
    activations. The result has no gradient.
    """

    name = "fuse_cells"
    requires = Feature.TENSORFLOW | Feature.CPU
    needs_constants = True

    def applies_to(self, graph: Graph) -> bool:
        return graph.has_op("Sigmoid") and graph.has_op("Tanh")

    def apply(self, rewriter: Rewriter) -> None:
        finder, settled = CellFinder(rewriter.facts), set()
        for before in editable_loops(rewriter):
            body = before.loop.body
            cells = list(filter(None, map(finder.lstm, body.with_op("Mul"))))
            if RARE_ATTR in before.loop.node.proto.attr or (
                len(cells) == 1 and not _fits_kernel(cells[0], rewriter)
            ):
                settled.add(body)
            elif len(cells) == 1:
                try:
                    replace_with_block(cells[0], before, rewriter)
                except DeclinedError as error:
                    rewriter.declined(before.loop.node, str(error))
                else:
                    settled.add(body)
                    rewriter.changed("LSTM loops fused")
        for scope in rewriter.scopes:
            if scope not in settled and scope.has_op("Sigmoid"):
                _fuse_steps(scope, finder, rewriter)


def _fits_kernel(cell: Cell, rewriter: Rewriter) -> bool:
    node, rows = cell.new_h.node, (rewriter.facts.shape(cell.new_h) or (None,))[0]
    if cell.size > _MAX_WEIGHTS or (rows or 0) > most_rows(cell):
        rewriter.declined(node, _TOO_WIDE if cell.size > _MAX_WEIGHTS else TOO_MANY_ROWS)
        return False
    return runs_on_cpu(node)


def _fuse_steps(scope: Scope, finder: CellFinder, rewriter: Rewriter) -> None:
    """The cells that are not a whole loop."""
    facts, blocks, in_flow = rewriter.facts, Blocks(), after_control_flow(scope)

    def cells(find: Callable[[Node], Cell | None], *ops: str) -> list[Cell]:
        found = map(find, (node for node in in_order(scope.with_op(*ops)) if node not in in_flow))
        return [c for c in found if c and _fits_kernel(c, rewriter) and _has_one_batch(c, facts)]

    for cell in cells(finder.gru, *ADD_OPS):
        rewriter.replace(cell.new_h.node, blocks.gru(cell))
        rewriter.changed("GRU cells fused")
    for chain in _chains(cells(finder.lstm, "Mul"), facts):
        rewriter.changed("LSTM cells fused", _fuse_chain(chain, blocks, rewriter))


def _fuse_chain(chain: Sequence[Cell], blocks: Blocks, rewriter: Rewriter) -> int:
    """Gives how many cells it fused. Unless their batch is known, they stay for a large one."""
    first, facts = chain[0], rewriter.facts
    build, (_, h), c = Builder(first.new_h.node), first.operands, first.c
    is_small = bool((facts.shape(first.new_h) or (None,))[0])
    if not c or not (is_small or chain[1:]):
        return 0
    inputs = build.op("Pack", *(cell.operands[0] for cell in chain), role="inputs")
    results = blocks.lstm(first, build.integers(len(chain), "steps"), inputs, h, c)
    outputs, memories = (build.op("Unpack", rows, num=len(chain)) for rows in results)
    values: dict[Tensor, Value] = {cell.new_h: outputs.output(n) for n, cell in enumerate(chain)}
    values |= {cell.new_c: memories.output(n) for n, cell in enumerate(chain) if cell.new_c}
    if not is_small:
        given = {h, c, *(cell.operands[0] for cell in chain)}
        inside = reach(
            (t.node for t in values), lambda n: [t.node for t in n.inputs if t not in given]
        )
        values = {t: value for t, value in values.items() if _is_needed_outside(t.node, inside)}
        fits = build.op("LessEqual", build.size(h, 0), build.integers(most_rows(first), "most"))
        cases = list(values.values()), _copies(list(values), inside, given)
        chosen = branch(first.new_h.node, fits, cases, list(map(facts.shape, values)), rewriter)
        values = dict(zip(values, chosen, strict=True))
    for old, value in values.items():
        rewriter.reset(old.node, build.op("Identity", rewriter.tensor(old.node.scope, value)))
    return len(chain)


def _is_needed_outside(node: Node, inside: Collection[Node]) -> bool:
    return node in node.scope.pinned or any(user not in inside for user in node.successors())


def _copies(
    tensors: list[Tensor], nodes: Collection[Node], given: Collection[Tensor]
) -> list[Value]:
    copies: dict[Node, New] = {}

    def copied(tensor: Tensor) -> Value:
        is_copied = tensor not in given and tensor.node in copies
        return copies[tensor.node].output(tensor.port) if is_copied else tensor

    for node in in_order(node for node in nodes if node.op != "_Arg"):
        copies[node] = Builder.like(node, *map(copied, node.inputs)).named(node.name)
    return list(map(copied, tensors))


def _has_one_batch(cell: Cell, facts: Facts) -> bool:
    """Whether its input and state are sure to. The kernels do not broadcast."""
    return all(gate.is_joined for gate in cell.gates) or _same_batch(*cell.operands, facts=facts)


def _same_batch(*tensors: Tensor, facts: Facts) -> bool:
    sizes = {(facts.shape(tensor) or (None,))[0] for tensor in tensors}
    return len(set(tensors)) == 1 or (len(sizes) == 1 and None not in sizes)


def _chains(cells: Sequence[Cell], facts: Facts) -> Iterator[list[Cell]]:
    """Steps with the same weights, each of which takes its states from the one before."""
    chains, by_memory = list[list[Cell]](), dict[Tensor | None, list[Cell]]()
    for cell in cells:
        chain = by_memory.pop(cell.c, None)
        if chain and chain[-1].new_h in cell.operands:
            following = cell.with_state(chain[-1].new_h)
            if _is_same_layer(following, chain[0]):
                by_memory[cell.new_c] = chain
                chain.append(following)
                continue
        width = len(cell.gates[0].bias)
        states = (t for t in cell.operands[::-1] if len(cell.gates[0].matrices[t]) == width)
        if cell.c and (h := next((t for t in states if _same_batch(t, cell.c, facts=facts)), None)):
            chains.append(by_memory.setdefault(cell.new_c, [cell.with_state(h)]))
    for chain in chains:
        assert chain[0].new_c
        later = reach([chain[0].new_c.node], Node.successors) if chain[1:] else {}
        feeds_back = any(cell.operands[0].node in later for cell in chain)
        yield from ([cell] for cell in chain) if feeds_back else [chain]


def _is_same_layer(cell: Cell, other: Cell) -> bool:
    def arrays(each: Cell) -> list[Array]:
        return [*each.weights(), *(v for gate in each.gates for v in gate.vectors.values())]

    first, second = arrays(cell), arrays(other)
    return len(first) == len(second) and all(map(np.array_equal, first, second))
