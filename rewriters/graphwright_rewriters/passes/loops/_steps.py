"""For `fuse_cells`: cells that are not a whole loop, such as the steps of an unrolled layer."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from graphwright_rewriters.analysis.frames import after_control_flow
from graphwright_rewriters.graph import Node, Scope, Tensor
from graphwright_rewriters.graph.traits import ADD_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.graph.walk import in_order, reach
from graphwright_rewriters.passes.loops._blocks import (
    MAY_BE_LARGE,
    Blocks,
    fits_kernel,
    known_rows,
    small_batch,
)
from graphwright_rewriters.passes.loops._cells import Cell, CellFinder
from graphwright_rewriters.passes.loops._versions import choose
from graphwright_rewriters.passes.serving._symbols import SymbolicShapes, identity_of
from graphwright_rewriters.rewriting import Builder, New, Rewriter, Value

_MAY_BROADCAST = "its input and its states may differ in their batch, which no kernel allows"


def fuse_steps(scope: Scope, rewriter: Rewriter, *, is_small: bool = False) -> None:
    """With `is_small`, the scope runs only on batches that gain by a kernel."""
    finder, blocks, in_flow = CellFinder(rewriter.facts), Blocks(), after_control_flow(scope)
    for kind, find, ops in (("GRU", finder.gru, ADD_OPS), ("LSTM", finder.lstm, ["Mul"])):
        found = map(find, (node for node in in_order(scope.with_op(*ops)) if node not in in_flow))
        if not (cells := [cell for cell in found if cell and fits_kernel(cell, rewriter)]):
            continue
        symbols = SymbolicShapes(scope, rewriter.facts)
        cells = [cell for cell in cells if _has_one_batch(cell, symbols, rewriter)]
        for chain in list(_chains(cells, symbols, rewriter)):
            if is_small or known_rows(chain[0], rewriter.facts):
                values = _kernels(chain, blocks)
            elif chain[1:]:
                values = _kernels_if_small(chain, rewriter)
            else:
                rewriter.declined(chain[0].new_h.node, MAY_BE_LARGE)
                continue
            for old, value in values.items():
                new = Builder(old.node).op("Identity", rewriter.tensor(scope, value))
                rewriter.reset(old.node, new)
            rewriter.changed(f"{kind} cells fused", len(chain))


def _kernels(chain: Sequence[Cell], blocks: Blocks) -> dict[Tensor, Value]:
    """What the states are after each step."""
    first, values = chain[0], dict[Tensor, Value]()
    build, h = Builder(first.new_h.node), first.operands[1]
    if not first.c:
        for cell in chain:
            x, h = cell.operands
            values[cell.new_h] = blocks.gru(cell, x, values.get(h, h))
        return values
    inputs = build.op("Pack", *(cell.operands[0] for cell in chain), role="inputs")
    results = blocks.lstm(first, build.integers(len(chain), "steps"), inputs, h, first.c)
    outputs, memories = (build.op("Unpack", rows, num=len(chain)) for rows in results)
    for step, cell in enumerate(chain):
        values |= {cell.new_h: outputs.output(step), cell.new_memory: memories.output(step)}
    return values


def _kernels_if_small(chain: Sequence[Cell], rewriter: Rewriter) -> dict[Tensor, Value]:
    """The same for those that are needed. The separate ops stay for a large batch."""
    first, h = chain[0], chain[0].operands[1]
    # Constants that are made inside a branch are of no use to another layer.
    values = _kernels(chain, Blocks())
    given = {h, first.c or h, *(cell.operands[0] for cell in chain)}
    inside = reach((t.node for t in values), lambda n: [t.node for t in n.inputs if t not in given])
    values = {t: value for t, value in values.items() if _is_needed_outside(t.node, inside)}
    others = _copies(list(values), inside, given)
    return choose(first.new_h.node, small_batch(h, first), values, others, rewriter)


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


def _has_one_batch(cell: Cell, symbols: SymbolicShapes, rewriter: Rewriter) -> bool:
    """Whether its input and state are sure to."""
    if not (is_sure := cell.is_joined or _same_batch(*cell.operands, symbols=symbols)):
        rewriter.declined(cell.new_h.node, _MAY_BROADCAST)
    return is_sure


def _same_batch(*tensors: Tensor, symbols: SymbolicShapes) -> bool:
    """Each is a matrix."""
    return len({identity_of((symbols.shape(tensor) or (0,))[0]) for tensor in tensors}) == 1


def _chains(
    cells: Sequence[Cell], symbols: SymbolicShapes, rewriter: Rewriter
) -> Iterator[list[Cell]]:
    """Steps with the same weights, each of which takes its states from the one before."""
    chains, by_memory = list[list[Cell]](), dict[Tensor, list[Cell]]()
    for cell in cells:
        chain = by_memory.pop(cell.c or cell.operands[1], None)
        if chain and chain[-1].new_h in cell.operands:
            following = cell.with_state(chain[-1].new_h)
            if _is_same_layer(following, chain[0]):
                by_memory[cell.new_memory] = chain
                chain.append(following)
                continue
        width = len(cell.gates[0].bias)
        states = (t for t in cell.operands[::-1] if len(cell.gates[0].matrices[t]) == width)
        alike = (t for t in states if not cell.c or _same_batch(t, cell.c, symbols=symbols))
        if h := next(alike, None):
            chains.append(by_memory.setdefault(cell.new_memory, [cell.with_state(h)]))
        else:
            rewriter.declined(cell.new_h.node, _MAY_BROADCAST)
    for chain in chains:
        later = reach([chain[0].new_memory.node], Node.successors) if chain[1:] else {}
        feeds_back = any(cell.operands[0].node in later for cell in chain)
        yield from ([cell] for cell in chain) if feeds_back else [chain]


def _is_same_layer(cell: Cell, other: Cell) -> bool:
    def arrays(each: Cell) -> list[Array]:
        return [*each.weights(), *(v for gate in each.gates for v in gate.vectors.values())]

    first, second = arrays(cell), arrays(other)
    return len(first) == len(second) and all(map(np.array_equal, first, second))
