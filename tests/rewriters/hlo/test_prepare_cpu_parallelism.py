import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jaxlib import _hlo

import graphwright
from graphwright_rewriters.hlo import Module
from graphwright_rewriters.hlo.partitions import outer_sizes, plan_partitions, read_partitions
from graphwright_rewriters.support import container
from tests.support import corpus
from tests.support.containers import limited_to
from tests.support.graphs import DIFFERENT, EQUIVALENT, NOT_VERIFIED, declined
from tests.support.hlo_programs import CASES, from_text, module_bytes, module_proto

PIPELINE = "prepare_cpu_parallelism(max_parallelism=4)"
BIG = "f32[512,512]"


def prepare(text, pipeline=PIPELINE, verify="require"):
    """Rewrite a module, and hold every result to what is true of all of them."""
    proto = from_text(text) if isinstance(text, str) else text
    result = graphwright.rewrite(proto, pipeline, verify=verify)
    _hlo.HloModule.from_serialized_hlo_module_proto(result.model.SerializeToString())
    assert graphwright.rewrite(result.model, pipeline, verify="off").model == result.model
    return result


def bodies(result):
    """The instructions of each computation, without its parameters."""
    return {
        c.name: [i.name for i in c.instructions if i.opcode != "parameter"]
        for c in result.model.computations
    }


def find(result, name):
    return next(i for i in Module(result.model).instructions() if i.name == name)


@pytest.mark.parametrize(
    ("shape", "table"),
    [
        ("f32[5,3]{1,0}", {1: [], 5: [5], 6: [3, 2], 99: [5, 3]}),
        ("f32[5,3]{0,1}", {3: [3], 4: [2, 2]}),
        ("f32[5,3,2]{2,1,0}", {7: [3, 2], 8: [4, 2], 9: [3, 3], 15: [5, 3], 16: [4, 2, 2]}),
        ("f32[1,1]", {4: []}),
        ("f32[0,9]", {4: []}),
    ],
)
def test_the_partition_table(shape, table):
    root = Module(from_text(f"ENTRY e {{ p = {shape} parameter(0) }}")).entry.root
    assert {target: plan_partitions(outer_sizes(root.shape), target) for target in table} == table


@given(st.lists(st.integers(1, 40), max_size=4), st.integers(1, 200))
def test_partitions_fit_both_the_shape_and_the_target(sizes, target):
    counts = plan_partitions(sizes, target)
    assert math.prod(counts) <= target
    assert all(1 <= count <= size for count, size in zip(counts, sizes, strict=False))


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_real_programs_keep_their_results(case):
    result = graphwright.rewrite(module_bytes(*case), PIPELINE)
    assert result.report.verification.verdict == EQUIVALENT, result.report.verification.reason
    assert result.report.diff.added_count > 0
    assert graphwright.rewrite(result.model, PIPELINE, verify="off").model == result.model


@pytest.mark.parametrize("path", corpus.models("hlo_text", "hlo_proto"))
def test_public_modules_are_rewritten_and_still_parse(path):
    result = graphwright.rewrite(path, PIPELINE)
    assert result.report.diff.added_count > 0
    assert graphwright.rewrite(result.model, PIPELINE, verify="off").report.diff.identical
    verdict = result.report.verification
    assert verdict.verdict == (NOT_VERIFIED if "tpu" in path.name else EQUIVALENT), verdict.reason
    assert "tpu" not in path.name or "past the budget" in verdict.reason


@pytest.mark.parametrize(("size", "counts"), [(2439, []), (2440, [2]), (3660, [3]), (99999, [4])])
def test_tasks_follow_the_cost(size, counts):
    # One transcendental and eight bytes an element cost 82.
    result = prepare(f"ENTRY e {{ p = f32[{size}] parameter(0) ROOT t = f32[{size}] tanh(p) }}")
    assert read_partitions(find(result, "t")) == counts
    assert (
        not counts or f"t: cost {82 * size:,}, partitions {counts}" in result.report.passes[0].notes
    )


def test_the_cores_of_the_clients_quota_are_the_default(client, tmp_path, monkeypatch):
    limited_to(tmp_path, 4096, 0.5)
    monkeypatch.setattr(container, "_GROUPS", tmp_path)
    report = client.rewrite(module_bytes("jax", "while", "traced"), verify="off").report
    assert report.pipeline == "prepare_cpu_parallelism(max_parallelism=1)"


def test_an_unknown_cost_falls_back_on_size_and_the_config_is_merged():
    result = prepare(
        """fused { a = f32[384,512] parameter(0)
              ROOT odd = f32[384,512] custom-call(a), custom_call_target="odd" }
        ENTRY e { p = f32[384,512] parameter(0)
          ROOT f = f32[384,512] fusion(p), kind=kLoop, calls=fused, backend_config={"keep":1} }""",
        verify="auto",
    )
    config = json.loads(find(result, "f").proto.backend_config)
    assert config == {"keep": 1, "outer_dimension_partitions": ["3"]}
    assert "'odd' is never run" in result.report.verification.reason


def test_heavy_instructions_that_stay_whole_say_why():
    result = prepare(
        f"""fused {{ a = {BIG} parameter(0) ROOT n = {BIG} negate(a) }}
        ENTRY e {{ p = {BIG} parameter(0) zero = s32[] constant(0) one = f32[] constant(1)
          dot = {BIG} dot(p, p), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
          update = {BIG} dynamic-update-slice(dot, p, zero, zero)
          noise = {BIG} rng(one, one), distribution=rng_normal
          custom = {BIG} fusion(p), kind=kCustom, calls=fused
          foreign = {BIG} negate(p), backend_config="not json"
          packed = s4[512,512] convert(p)
          ROOT all = ({BIG}, {BIG}, {BIG}, {BIG}) tuple(update, noise, custom, foreign) }}""",
        verify="off",
    )
    assert not any(map(read_partitions, Module(result.model).instructions()))
    reasons = declined(result)
    for name, word in {"dot": "library", "update": "in place", "custom": "loop fusion"}.items():
        assert word in reasons[name]
    assert {"noise", "foreign", "packed"} <= reasons.keys()


def test_loop_bodies_and_branches_are_assigned():
    for name, opcode in (("while", "sine"), ("conditional", "exponential")):
        module = Module(prepare(module_proto("jax", name, "traced"), verify="off").model)
        [inner] = (i for i in module.instructions() if i.opcode == opcode)
        assert read_partitions(inner) == [4]


def test_chains_grow_to_a_sole_user_with_no_other_computed_operand():
    result = prepare("""ENTRY e { p = f32[4] parameter(0) k = f32[4] constant({1,2,3,4})
        a = f32[4] negate(p)  b = f32[4] add(a, k)  c = f32[4] multiply(b, p)
        d = f32[4] abs(c)  f = f32[4] tanh(c)
        g = f32[4] add(d, f)  ROOT h = f32[4] negate(g) }""")
    found = bodies(result)
    assert [found[f"pp_{head}"] for head in "adfg"] == [["a", "b", "c"], ["d"], ["f"], ["g", "h"]]
    assert {i.opcode for i in Module(result.model).entry} == {"parameter", "constant", "call"}


def test_a_split_instruction_is_alone_and_a_lone_call_is_not_wrapped():
    result = prepare(f"""heavy {{ x = {BIG} parameter(0) ROOT y = {BIG} tanh(x) }}
        ENTRY e {{ p = f32[] parameter(0)  a = f32[] negate(p)
          b = {BIG} broadcast(a), dimensions={{}}
          c = {BIG} call(b), to_apply=heavy
          ROOT d = f32[1,1] slice(c), slice={{[0:1],[0:1]}} }}""")
    assert bodies(result)["e"] == ["pp_a.call", "pp_b.call", "c", "pp_d.call"]
    assert read_partitions(find(result, "b")) == read_partitions(find(result, "y")) == [4]


def test_only_a_chain_of_nothing_but_bitcasts_starts_with_a_copy():
    result = prepare("""ENTRY e { p = f32[4] parameter(0)
        a = f32[2,2] bitcast(p)  b = f32[1,4] bitcast(a)
        c = f32[2,2] bitcast(p)  d = f32[2,2] copy(c)
        ROOT t = (f32[1,4], f32[2,2]) tuple(b, d) }""")
    assert bodies(result)["pp_a"] == ["pp_a.copy", "a", "b", "pp_b.copy"]
    assert bodies(result)["pp_c"] == ["c", "d"]


def test_roots_that_forward_a_buffer_are_copied_or_rebuilt():
    result = prepare(
        """loop { a = f32[4] parameter(0) ROOT forwarded = f32[2,2] bitcast(a) }
        custom { b = f32[4] parameter(0) ROOT kept = f32[2,2] bitcast(b) }
        inner { c = ((f32[4], f32[4])) parameter(0)
          ROOT pair = (f32[4], f32[4]) get-tuple-element(c), index=0 }
        same { ROOT d = f32[4] parameter(0) }
        ENTRY e { p = f32[4] parameter(0)  q = ((f32[4], f32[4])) parameter(1)
          f = f32[2,2] fusion(p), kind=kLoop, calls=loop
          g = f32[2,2] fusion(p), kind=kCustom, calls=custom
          h = (f32[4], f32[4]) call(q), to_apply=inner  i = f32[4] call(p), to_apply=same
          ROOT t = (f32[2,2], f32[2,2], (f32[4], f32[4]), f32[4]) tuple(f, g, h, i) }""",
        verify="off",
    )
    roots = {c.label: c.root.opcode for c in Module(result.model).computations}
    assert [roots[name] for name in ("loop", "custom", "inner", "same")] == [
        "copy",
        "bitcast",
        "tuple",
        "parameter",
    ]


def test_control_edges_effects_sharding_aliasing_and_the_schedule_are_kept():
    result = prepare(
        """HloModule m, is_scheduled=true, input_output_alias={ {}: (0, {}, may-alias) }
        ENTRY e { p = f32[4] parameter(0)  token0 = token[] after-all()
          a = f32[4] negate(p), sharding={replicated}, metadata={op_name="mine"}
          out = token[] outfeed(p, token0), outfeed_shape=f32[4], control-predecessors={a}
          b = f32[4] abs(a), control-predecessors={out}
          ROOT c = f32[4] add(b, p) }""",
        verify="auto",
    )
    entry = Module(result.model).entry
    assert [step.name for step in entry.schedule] == [
        "p",
        "token0",
        "pp_a.call",
        "out",
        "pp_b.call",
    ]
    first, out, second = entry.schedule[2:]
    assert (list(out.controls), list(second.controls)) == ([first], [out])
    assert first.proto.HasField("sharding")
    assert first.proto.metadata.op_name == find(result, "a").proto.metadata.op_name == "mine"
    assert result.model.input_output_alias.entries
    assert "'outfeed' is never run" in result.report.verification.reason


def test_old_flat_ids_stay_flat():
    proto = module_proto("jax", "scan", "traced")
    flat = {i.id: n for n, i in enumerate(i for c in proto.computations for i in c.instructions)}
    for computation in proto.computations:
        computation.root_id = flat[computation.root_id]
        for instruction in computation.instructions:
            instruction.id = flat[instruction.id]
            instruction.operand_ids[:] = [flat[number] for number in instruction.operand_ids]
    ids = [i.id for c in prepare(proto).model.computations for i in c.instructions]
    assert max(ids) < 2**32
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize("stage", ["traced", "optimized"])
def test_a_changed_module_is_caught(stage):
    wrong = module_proto("jax", "while", stage)
    next(
        i for c in wrong.computations for i in c.instructions if i.opcode == "sine"
    ).opcode = "cosine"
    assert graphwright.verify(module_bytes("jax", "while", stage), wrong).verdict == DIFFERENT
