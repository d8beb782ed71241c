"""The pattern language. A pattern shows the shape of graph that it matches.

`op` matches backwards, from a node to its inputs. `chain` matches forwards, from a node through the
one reader of each, as a fused kernel takes in the ops after it. A string matches any tensor, and
names it. A name that is used twice is one tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from types import EllipsisType
from typing import Any

from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.rewriting import matcher
from graphwright_rewriters.rewriting.matcher import PREVIOUS as PREVIOUS
from graphwright_rewriters.rewriting.matcher import NodeTest, OpPattern, Pattern


def op(
    ops: str | Collection[str],
    *operands: Pattern | str | EllipsisType,
    name: str = "",
    where: NodeTest | None = None,
    commutes: bool = False,
    **attrs: Any,
) -> OpPattern:
    """The first output of a node with one of these ops and these attributes, that passes `where`.

    `name` names the node. A last `...` allows further inputs. The operands match in any order if
    the op is commutative, or with `commutes`.
    """
    given = [as_pattern(operand) for operand in operands if operand is not ...]
    wanted = {key: v.encode() if isinstance(v, str) else v for key, v in attrs.items()}
    ops = frozenset([ops] if isinstance(ops, str) else ops)
    return OpPattern(ops, given, len(given) < len(operands), wanted, name, where, commutes)


def constant(name: str, where: Callable[[Array], object] | None = None) -> Pattern:
    """A constant of at most 65,536 elements. The name is for its value, at each use."""
    return matcher.ConstantPattern(name, where)


def single_use(pattern: OpPattern) -> OpPattern:
    """A node that nothing but its reader needs, and that is on the same device."""
    return replace(pattern, has_single_use=True)


def edge(name: str, pattern: Pattern | str) -> Pattern:
    """The same pattern. The name is for the input that matched it, as a `Use`."""
    return matcher.EdgePattern(name, as_pattern(pattern))


def either(*choices: Pattern | str) -> Pattern:
    """Each of these in turn. A name that the matching one lacks is None."""
    return matcher.Alternatives(list(map(as_pattern, choices)))


def optional(step: Pattern) -> Pattern:
    """It, or else nothing in a chain, and its first operand anywhere else."""
    return repeated(step, 1)


def repeated(step: Pattern, at_most: int) -> Pattern:
    """`optional` several times over, the most first. A name in it would be the same each time."""
    if isinstance(step, OpPattern) and step.operands and PREVIOUS not in step.names:
        first, *others = step.operands
        inner = repeated(step, at_most - 1) if at_most > 1 else first
        return either(replace(step, operands=[inner, *others]), first)
    return either(chain(step, repeated(step, at_most - 1)) if at_most > 1 else step, chain())


def chain(*steps: Pattern) -> Pattern:
    """Nodes in a row, each the only reader of the one before it, which it knows as `PREVIOUS`.

    The match lists them as `nodes`, and its root is the last. A chain may be a step of another.
    """
    return matcher.Chain(steps)


def region(last: OpPattern, name: str = "", where: NodeTest | None = None) -> Pattern:
    """A step of a chain where it forks and joins again, as it does in `x * sigmoid(x)`.

    Its nodes pass `where`, and read only `PREVIOUS`, constants and each other. Nothing else needs
    any but the last, which matches the pattern. The name is for all of them, in order.
    """
    return matcher.RegionPattern(last, name, where)


def as_pattern(given: Pattern | str) -> Pattern:
    if not isinstance(given, Pattern | str):
        raise TypeError(f"{given!r} is not a pattern. Give a name, op(...) or constant(...).")
    return matcher.TensorPattern(given) if isinstance(given, str) else given
