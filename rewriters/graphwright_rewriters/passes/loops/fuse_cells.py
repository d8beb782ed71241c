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
from graphwright_rewriters.passes.loops._versions import Guard, choose, run_copy_where
from graphwright_rewriters.passes.serving._base import ServingPass, runs_on_cpu
from graphwright_rewriters.passes.serving._symbols import SymbolicShapes, identity_of
from graphwright_rewriters.rewriting import Builder, DeclinedError, Facts, New, Rewriter, Value
from graphwright_rewriters.rewriting.preheader import Preheader
from graphwright_rewriters.targets import Feature

# The kernels lay their weights out anew in each step, which is too slow for more.
_MAX_WEIGHTS = 1 << 17
_TOO_WIDE = "a cell this wide is quicker as separate ops"
_MAY_BE_LARGE = "its batch is open, and a large one is quicker as separate ops"
_MAY_BROADCAST = "its input and its states may differ in their batch, which no kernel allows"


class FuseCells(ServingPass):
    """Run the cells of LSTMs and GRUs as TensorFlow's block kernels.

    A cell is known by its arithmetic, so it may come from Keras, from TensorFlow 1 or from your own
    code, with its gates in any order, and with peepholes.

    - A loop that only runs an LSTM over a sequence becomes one `BlockLSTMV2`. It may be masked,
      reversed, stateful or limited by each row's length.
    - So do the steps of an unrolled LSTM, and a cell in a loop that does more, if its batch is
      known.
    - A GRU's cell becomes a `GRUBlockCell` if it resets its state before the product. Keras's
      default, `reset_after=True`, has no such kernel. The kernel does not broadcast, so in a loop
      the batch has to be known, or the input joined to the state as TensorFlow 1 has it.

    The kernels are slower on a large state. So where the batch is open, the separate ops of a loop
    or an unrolled LSTM stay behind a branch, for requests whose batch times its width is over
    2,048. The weights are then stored in both layouts. The pass leaves cells of over 131,072
    weights, and cells with other activations. The result has no gradient.
    """

    name = "fuse_cells"
    requires = Feature.TENSORFLOW | Feature.CPU
    needs_constants = True

    def applies_to(self, graph: Graph) -> bool:
        return graph.has_op("Sigmoid") and graph.has_op("Tanh")

    def apply(self, rewriter: Rewriter) -> None:
        finder, settled = CellFinder(rewriter.facts), set()
        for before in editable_loops(rewriter):
            if (
                RARE_ATTR in before.loop.node.proto.attr
                or _settle_lstm(before, finder, rewriter)
                or _settle_gru(before, finder, rewriter)
            ):
                settled.add(before.loop.body)
        for scope in rewriter.scopes:
            if scope not in settled and scope.has_op("Sigmoid"):
                _fuse_steps(scope, finder, rewriter)


def _settle_lstm(before: Preheader, finder: CellFinder, rewriter: Rewriter) -> bool:
    """Says whether nothing is left to be done in the loop's body."""
    cells = list(filter(None, map(finder.lstm, before.loop.body.with_op("Mul"))))
    if len(cells) != 1:
        return False
    if _fits_kernel(cells[0], rewriter):
        try:
            replace_with_block(cells[0], before, rewriter)
        except DeclinedError as error:
            rewriter.declined(before.loop.node, str(error))
            return False
        rewriter.changed("LSTM loops fused")
    return True


def _settle_gru(before: Preheader, finder: CellFinder, rewriter: Rewriter) -> bool:
    """The same for GRUs whose batch is open, which get their kernel in a copy of the loop."""
    loop, build = before.loop, before.build
    found = filter(None, map(finder.gru, loop.body.with_op(*ADD_OPS)))
    cells = [c for c in found if _is_joined(c) and _fits_kernel(c, rewriter)]
    if not cells or _known_rows(widest := min(cells, key=most_rows), rewriter.facts):
        return False
    if before.effects or (slot := loop.slot_of(widest.operands[1])) is None:
        rewriter.declined(widest.new_h.node, _MAY_BE_LARGE)
    else:
        guard = _is_small_batch(before.start(slot), widest, build)
        _fuse_steps(run_copy_where(guard, before, rewriter), finder, rewriter)
    return True


def _known_rows(cell: Cell, facts: Facts) -> int | None:
    return (facts.shape(cell.new_h) or (None,))[0]


def _is_small_batch(state: Tensor, cell: Cell, build: Builder) -> Guard:
    most = most_rows(cell)
    return Guard(
        build.op("LessEqual", build.size(state, 0), build.integers(most, "most")), most + 1
    )


def _fits_kernel(cell: Cell, rewriter: Rewriter) -> bool:
    node, rows = cell.new_h.node, _known_rows(cell, rewriter.facts)
    if cell.size > _MAX_WEIGHTS or (rows or 0) > most_rows(cell):
        rewriter.declined(node, _TOO_WIDE if cell.size > _MAX_WEIGHTS else TOO_MANY_ROWS)
        return False
    return runs_on_cpu(node)


def _fuse_steps(scope: Scope, finder: CellFinder, rewriter: Rewriter) -> None:
    """The cells that are not a whole loop."""
    blocks, in_flow = Blocks(), after_control_flow(scope)

    def cells(find: Callable[[Node], Cell | None], *ops: str) -> list[Cell]:
        found = map(find, (node for node in in_order(scope.with_op(*ops)) if node not in in_flow))
        return [cell for cell in found if cell and _fits_kernel(cell, rewriter)]

    if grus := cells(finder.gru, *ADD_OPS):
        symbols = SymbolicShapes(scope, rewriter.facts)
        for cell in [cell for cell in grus if _has_one_batch(cell, symbols, rewriter)]:
            rewriter.replace(cell.new_h.node, blocks.gru(cell))
            rewriter.changed("GRU cells fused")
    if lstms := cells(finder.lstm, "Mul"):
        symbols = SymbolicShapes(scope, rewriter.facts)
        lstms = [cell for cell in lstms if _has_one_batch(cell, symbols, rewriter)]
        for chain in list(_chains(lstms, symbols, rewriter)):
            rewriter.changed("LSTM cells fused", _fuse_chain(chain, blocks, rewriter))


def _fuse_chain(chain: Sequence[Cell], blocks: Blocks, rewriter: Rewriter) -> int:
    """Gives how many cells it fused. Unless their batch is known, they stay for a large one."""
    first, facts = chain[0], rewriter.facts
    build, (_, h), c = Builder(first.new_h.node), first.operands, first.c
    assert c
    is_small = bool(_known_rows(first, facts))
    if not (is_small or chain[1:]):
        rewriter.declined(first.new_h.node, _MAY_BE_LARGE)
        return 0
    inputs = build.op("Pack", *(cell.operands[0] for cell in chain), role="inputs")
    # Constants that are made inside a branch are of no use to another layer.
    blocks = blocks if is_small else Blocks()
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
        others, guard = _copies(list(values), inside, given), _is_small_batch(h, first, build)
        values = choose(first.new_h.node, guard, values, others, rewriter)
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


def _is_joined(cell: Cell) -> bool:
    return all(gate.is_joined for gate in cell.gates)


def _has_one_batch(cell: Cell, symbols: SymbolicShapes, rewriter: Rewriter) -> bool:
    """Whether its input and state are sure to."""
    if not (is_sure := _is_joined(cell) or _same_batch(*cell.operands, symbols=symbols)):
        rewriter.declined(cell.new_h.node, _MAY_BROADCAST)
    return is_sure


def _same_batch(*tensors: Tensor, symbols: SymbolicShapes) -> bool:
    """Each is a matrix."""
    return len({identity_of((symbols.shape(tensor) or (0,))[0]) for tensor in tensors}) == 1


def _chains(
    cells: Sequence[Cell], symbols: SymbolicShapes, rewriter: Rewriter
) -> Iterator[list[Cell]]:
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
        alike = (t for t in states if cell.c and _same_batch(t, cell.c, symbols=symbols))
        if h := next(alike, None):
            chains.append(by_memory.setdefault(cell.new_c, [cell.with_state(h)]))
        else:
            rewriter.declined(cell.new_h.node, _MAY_BROADCAST)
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
