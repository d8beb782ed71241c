from dataclasses import dataclass, make_dataclass

import pytest
import tensorflow as tf

from graphwright import InternalError, LimitError
from graphwright_rewriters.graph import Tensor
from graphwright_rewriters.graph.check import check_scope
from graphwright_rewriters.graph.importer import load_graph
from graphwright_rewriters.graph.interface import set_interface
from graphwright_rewriters.passes.inference.prune import Prune
from graphwright_rewriters.passes.training.clone_constants import CloneConstants
from graphwright_rewriters.pipeline import (
    catalog,
    format_pipeline,
    list_passes,
    parse_pipeline,
    run_passes,
)
from graphwright_rewriters.pipeline.grammar import PassSpec, parse_calls
from graphwright_rewriters.pipeline.parse import _parse
from graphwright_rewriters.pipeline.presets import PRESETS
from graphwright_rewriters.pipeline.repeat import Repeat
from graphwright_rewriters.rewriting import GraphPass, option
from tests.support.graphs import of_x, ops, refused, rewrite, rewrite_here, sketch


@pytest.mark.parametrize(
    "text",
    [
        "prune clone_constants(max_elements=3,default_device=GPU)",
        "\n  prune()\r\n  clone_constants ( max_elements = \"3\" , default_device='GPU', )\n",
        "prune, # drop the rest\n \\\n clone_constants(max_elements=3 default_device=GPU)",
    ],
)
def test_spelling_is_lenient(text):
    passes = parse_pipeline(text)
    assert passes == [Prune(), CloneConstants(max_elements=3, default_device="GPU")]
    assert format_pipeline(passes) == "prune clone_constants(max_elements=3, default_device=GPU)"


def test_a_repeated_key_collects_values():
    assert parse_calls('p(k=1, k="a,b", j="")') == [PassSpec("p", {"k": ["1", "a,b"], "j": [""]})]


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_stands_for_its_pipeline(name):
    assert parse_pipeline(name) == parse_pipeline(PRESETS[name].pipeline) != []


@pytest.mark.parametrize(
    ("text", "reason", "message"),
    [
        ("prun", "UNKNOWN_PASS", "Did you mean 'prune'"),
        ("traning", "UNKNOWN_PASS", "Did you mean 'training'"),
        ("clone_constants(max_element=1)", "UNKNOWN_OPTION", "Did you mean 'max_elements'"),
        ("training(max_elements=1)", "UNKNOWN_OPTION", "write out its passes"),
        ("serving(row=2)", "UNKNOWN_OPTION", "Did you mean 'rows'"),
        ("serving(rows=0)", "INVALID_OPTION", "In serving, rows must be at least 1"),
        ("clone_constants(max_elements=few)", "INVALID_OPTION", "must be an integer"),
        ("clone_constants(max_elements=-1)", "INVALID_OPTION", "at least 0"),
        ("clone_constants(max_elements=1, max_elements=2)", "INVALID_OPTION", "one value"),
        ("clone_constants(default_device=/a/b)", "INVALID_OPTION", "device type"),
        ("prune(", "INVALID_PIPELINE", "character 7.*the end"),
        ('prune(a="b)', "INVALID_PIPELINE", "quotes closed"),
        ("repeat(prune", "INVALID_PIPELINE", "the end"),
        ("repeat prune", "INVALID_PIPELINE", "the passes to repeat"),
        ("repeat(lower_to_corert)", "INVALID_PIPELINE", "cannot be repeated"),
        ("prune(a)", "INVALID_PIPELINE", "'=' after 'a'"),
    ],
)
def test_a_bad_pipeline_is_refused(text, reason, message):
    with refused(reason, message):
        parse_pipeline(text)


def test_an_endless_pipeline_is_refused():
    with pytest.raises(LimitError):
        parse_pipeline("prune " * 2000)
    with pytest.raises(LimitError):
        parse_pipeline("repeat(" * 2000)


@pytest.mark.parametrize(
    ("sabotage", "message"),
    [
        (lambda rewriter, a, b, c: rewriter.remove([a]), "'b' needs 'a'"),
        (lambda rewriter, a, b, c: rewriter.remove([c]), "'c' is named from outside"),
        (lambda rewriter, a, b, c: rewriter.add_control(a, c), "cycle"),
        (lambda rewriter, a, b, c: rewriter.set_inputs(c, [Tensor(b, 1)]), "output 1 of 'b'"),
    ],
)
def test_a_pass_that_breaks_the_graph_is_named(sabotage, message):
    @dataclass(frozen=True)
    class Vandal(GraphPass):
        name = "vandal"

        def apply(self, rewriter):
            sabotage(rewriter, *rewriter.graph.main)

    graph = load_graph(sketch(a="Odd", b="Neg a", c="Neg b"))
    check_scope(graph.main)
    set_interface(graph, [], [])
    with pytest.raises(InternalError, match=f"vandal broke the graph.*{message}") as caught:
        run_passes(graph, [Prune(), Vandal(), Prune()], print)
    assert caught.value.reason == "BROKEN_PASS"


def test_a_repeat_is_spelled_as_it_was_written():
    text = "repeat(prune repeat(simplify clone_constants(max_elements=3))) prune"
    assert format_pipeline(parse_pipeline(text.replace(" ", " # why\r\n "))) == text


def test_a_repeat_goes_on_while_a_pass_finds_work():
    graph = of_x(
        lambda x: tf.cond(tf.constant(1) < 2, lambda: x * (tf.constant(2.0) + 1), lambda: x)
    )
    body = "inline_functions resolve_branches fold_constants prune"
    once, settled = (rewrite(graph, text, outputs="y") for text in (body, f"repeat({body})"))
    assert "StatelessIf" in ops(once.model)
    assert ops(settled.model).keys() <= {"Mul", "NoOp", "IdentityN"}
    idle = [run.name for run in settled.report.passes if not run.changes]
    assert len(idle) == len(set(idle))


def test_a_repeat_that_never_settles_stops_and_says_so():
    @dataclass(frozen=True)
    class Restless(GraphPass):
        name = "restless"

        def apply(self, rewriter):
            rewriter.changed("nothing")

    graph = load_graph(sketch(a="Odd"))
    reports, _ = run_passes(graph, [Repeat([Repeat([Restless()])])], lambda stage: None)
    assert len(reports) == 32
    assert "there may be more to do" in reports[-1].notes[0]


def test_a_preset_leaves_out_a_doubtful_pass_also_inside_a_repeat():
    spelled = PRESETS["serving"].pipeline.replace("fold_transposes", "").replace("fuse_kernels", "")
    asked = "serving(without=fold_transposes, without=fuse_kernels)"
    assert parse_pipeline(asked) == parse_pipeline(spelled)
    with refused("INVALID_OPTION", "without takes .*, not 'guard_fusions'"):
        parse_pipeline("serving(without=guard_fusions)")


def test_a_preset_hands_its_options_to_its_passes():
    spelled = PRESETS["serving"].pipeline.replace("batch_towers", "batch_towers(rows=64)")
    spelled = spelled.replace("fold_constants", "fold_constants(max_growth=9)")
    assert parse_pipeline("serving(rows=64, max_growth=9)") == parse_pipeline(spelled)
    [listed] = list_passes("serving").presets
    names = [option.name for option in listed.options]
    limits = ["max_growth", "max_bytes"]
    assert names == ["rows", "input_elements", *limits, "keep_constants", "drop_nan", "without"]


@dataclass(frozen=True)
class Noting(GraphPass):
    """Note a number."""

    name = "noting"

    share: float = option(0.5, "The number.", minimum=0)

    def apply(self, rewriter):
        rewriter.log.note(repr(self.share))


@pytest.fixture
def catalogue():
    yield catalog
    catalog._catalogue.cache_clear()
    _parse.cache_clear()


def test_a_pass_can_be_added_and_may_have_an_option_that_is_a_float(catalogue):
    catalogue.add_pass(Noting)
    _, report = rewrite_here(sketch(a="Odd").SerializeToString(), "noting(share=2.5e-7) noting")
    assert [run.notes for run in report.passes] == [["2.5e-07"], ["0.5"]]
    assert parse_pipeline(report.pipeline) == [Noting(2.5e-7), Noting()]
    assert list_passes("noting").passes[0].options[0].type == "number"
    for value, message in [("nan", "a number"), ("1e999", "a number"), ("-.1", "at least 0")]:
        with refused("INVALID_OPTION", message):
            parse_pipeline(f"noting(share={value})")


@pytest.mark.parametrize(
    ("name", "field", "message"),
    [
        ("prune", ("share", float, option(1.0, "")), "taken"),
        ("serving", ("share", float, option(1.0, "")), "taken"),
        ("two words", ("share", float, option(1.0, "")), "cannot be written"),
        ("odd", ("share", complex, option(1j, "")), "an int, a float"),
        ("odd", ("share", float, 1.0), "made by `option`"),
    ],
)
def test_a_pass_that_no_pipeline_could_use_is_not_added(catalogue, name, field, message):
    odd = make_dataclass("Odd", [field], bases=(Noting,), namespace={"name": name}, frozen=True)
    with pytest.raises(ValueError, match=message):
        catalogue.add_pass(odd)
