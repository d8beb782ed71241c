import subprocess
import sys

import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.compiler.xla.service.hlo_pb2 import HloProto, HloSnapshot

import graphwright
from tests.support.graphs import DIFFERENT, of_x, refused, rewrite
from tests.support.hlo_programs import from_text

TEXT = """HloModule m
sum { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY e {
  p = f32[20] parameter(0)
  k = f32[20] constant({1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,0.123456789})
  zero = f32[] constant(0)
  q = f32[20] multiply(p, k)
  ROOT r = f32[] reduce(q, zero), dimensions={0}, to_apply=sum
}
"""
MODULE = from_text(TEXT)
WRAPPED = HloProto(hlo_module=MODULE, buffer_assignment={"logical_buffers": [{"id": 1}]})


@pytest.mark.parametrize(
    "message", [MODULE, WRAPPED, HloSnapshot(hlo=WRAPPED, execution_platform="cpu")]
)
def test_each_message_comes_back_in_its_own_form(message):
    assert rewrite(message, "").model == message
    text = text_format.MessageToString(message).encode()
    assert rewrite(text, "").model == text
    result = rewrite(message, None, verify="require")
    assert "pp_q" in str(result.model)
    assert "buffer_assignment" not in str(result.model)
    assert bool(result.report.warnings) == (message is not MODULE)
    assert ("execution_platform" in str(result.model)) == isinstance(message, HloSnapshot)


@pytest.mark.parametrize(
    "text", [TEXT.replace("\n", "\r\n"), "\ufeff" + TEXT, f"// é\n/* x */\n{TEXT}"]
)
def test_text_as_editors_save_it_reads_like_clean_text(text):
    clean = rewrite(TEXT.encode(), None, verify="require").model
    assert rewrite(text.encode(), None).model == clean
    assert clean.startswith(b"HloModule m")
    assert b"0.123456" in clean


def test_commands_convert_inspect_and_diff(cli, server, tmp_path):
    text, binary, out = (tmp_path / name for name in ("m.hlo", "m.pb", "out.txt"))
    text.write_text(TEXT)
    assert cli("rewrite", text, "-o", binary, "-p", "", "--server", server)[0] == 0
    assert cli("diff", text, binary)[0] == 0
    assert "binary HloModuleProto: 8 nodes" in cli("inspect", binary)[1]
    assert "Verdict: equivalent" in cli("rewrite", binary, "-o", out, "--server", server)[1]
    assert "root: r -> pp_q.call" in cli("diff", binary, out)[1]


def _entry(proto):
    return proto.computations[1]


@pytest.mark.parametrize(
    ("damage", "reason", "message"),
    [
        (lambda m: _entry(m).instructions[-1].operand_ids.append(999), "MISSING_INPUT", "'r'.*999"),
        (
            lambda m: _entry(m).instructions[-1].called_computation_ids.append(9),
            "MISSING_INPUT",
            "'r'",
        ),
        (lambda m: setattr(_entry(m), "root_id", 77), "MISSING_INPUT", "root of e"),
        (lambda m: setattr(m, "entry_computation_id", 77), "MALFORMED_MODEL", "no entry"),
        (lambda m: m.ClearField("computations"), "MALFORMED_MODEL", "no entry"),
        (
            lambda m: _entry(m).instructions[0].operand_ids.append(_entry(m).root_id),
            "ILLEGAL_CYCLE",
            "'p' needs 'r'",
        ),
        (
            lambda m: (
                m.computations[0].instructions[-1].called_computation_ids.append(_entry(m).id)
            ),
            "ILLEGAL_CYCLE",
            "recursion",
        ),
        (
            lambda m: _entry(m).instructions[-1].ClearField("operand_ids"),
            "INVALID_NODE",
            "'r' has too few",
        ),
        (
            lambda m: _entry(m).instructions.append(_entry(m).instructions[0]),
            "DUPLICATE_NAME",
            "'p'",
        ),
    ],
)
def test_a_bad_module_is_refused(damage, reason, message):
    damage(module := from_text(TEXT))
    with refused(reason, message):
        rewrite(module, None)


def test_text_that_does_not_parse_names_the_line():
    with refused("MALFORMED_MODEL", "line 7: .*nope"):
        rewrite(TEXT.replace("(p, k)", "(p, nope)").encode(), None)


def test_graphs_and_modules_do_not_mix():
    with refused("INVALID_PIPELINE", "prune does not work on"):
        rewrite(MODULE, "prune")
    with refused("INVALID_PIPELINE", "default pipeline for it is training"):
        rewrite(of_x(tf.tanh), "prepare_cpu_parallelism")
    with refused("UNSUPPORTED_FORMAT", "two graphs, or two HLO modules"):
        graphwright.verify(MODULE, of_x(tf.tanh))


def test_without_jax_a_proto_is_rewritten_but_not_verified(tmp_path):
    (tmp_path / "m.pb").write_bytes(MODULE.SerializeToString())
    (tmp_path / "m.hlo").write_text(TEXT)
    script = """
import sys
sys.modules["jax"] = sys.modules["jaxlib"] = None
from graphwright_rewriters import engine
def rewrite(name):
    return engine.rewrite({name: open(name, "rb").read()}, engine.Options())
_, report = rewrite("m.pb")
print(report.diff.added_count > 0, report.verification.reason)
rewrite("m.hlo")
"""
    ran = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert ran.stdout.startswith("True Running HLO needs the jax extra")
    assert "pip install '.[jax]'" in ran.stdout
    assert "InvalidInputError: HLO text needs the jax extra" in ran.stderr


ELIDED = """HloModule m
ENTRY e {
  x = f32[512,512]{1,0} parameter(0), metadata={op_name="not constant({...})"}
  w = f32[512,512]{1,0} constant({...})
  p = f32[512,512]{1,0} multiply(x, w) // nor ...
  ROOT y = f32[512,512]{1,0} tanh(p)
}
"""
PARALLEL = "prepare_cpu_parallelism(max_parallelism=4)"


@pytest.mark.parametrize("text", [ELIDED, ELIDED.replace("({...})\n", "( { ... } )\r\n")])
def test_an_elided_constant_stays_elided_and_the_verdict_says_so(text):
    result = rewrite(text.encode(), PARALLEL, verify="require")
    assert result.report.diff.added_count
    assert b"%w = f32[512,512]{1,0} constant({...})" in result.model
    assert len(result.model) < 5000
    assert "elided constants were made up" in result.report.verification.reason


def test_made_up_constants_still_show_a_difference():
    other = ELIDED.replace("multiply", "add")
    assert graphwright.verify(ELIDED.encode(), other.encode()).verdict == DIFFERENT


def test_an_elided_constant_cannot_be_written_as_binary(tmp_path):
    with refused("INVALID_OPTION", "leaves out the values of 'w'.*--xla_dump_large_constants"):
        rewrite(ELIDED.encode(), PARALLEL, output=tmp_path / "out.pb")
    assert not list(tmp_path.iterdir())
    with refused("MALFORMED_MODEL", "line 4 leaves something out"):
        rewrite(ELIDED.replace("({...})\n", "({{1, ...}})\n").encode(), "")


def test_new_instructions_are_numbered_within_their_computation():
    """XLA gives each computation a table as long as its largest id."""
    lines = [f"v{n + 1} = f32[512,512] tanh(v{n})" for n in range(100)]
    text = "\n".join(["HloModule m", "ENTRY e {", "v0 = f32[512,512] parameter(0)", *lines, "}"])
    module = rewrite(from_text(text), PARALLEL).model
    assert len(module.computations) > 10
    for computation in module.computations:
        if computation.id != module.entry_computation_id:
            assert max(i.id & 0xFFFFFFFF for i in computation.instructions) < 50
