import os
import re
import shutil
import subprocess

import pytest
import tensorflow as tf

from tests.support.graphs import of_x, sketch

CHROMIUM = shutil.which("chromium")
HOSTILE = '</td><img src=x onerror="document.body.remove()"><script>document.body.remove()</script>'

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")


def rendered(page, search="", box="search"):
    """The page after its script has run in a browser."""
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={page.parent / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = [CHROMIUM, *flags, "--dump-dom", f"{page.as_uri()}#{box}={search}"]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def shown_rows(dom, box="search"):
    table = dom.partition(f'id="{box}-rows"')[2].partition("</tbody>")[0]
    return re.findall(r"<tr>(.*?)</tr>", table, re.DOTALL)


def test_a_rewrite_shows_its_verdict_first_and_can_be_searched(tmp_path, cli):
    model, page = tmp_path / "m.pb", tmp_path / "r.html"
    model.write_bytes(
        of_x(lambda x: tf.identity(x, name="needless") + tf.sqrt(4.0)).SerializeToString()
    )
    assert (
        cli("rewrite", model, "-o", tmp_path / "o.pb", "-p", "inference", "--report", page)[0] == 0
    )
    dom = rendered(page, "removed+needless")
    places = [
        dom.index(text)
        for text in (
            "Equivalent",
            "Target: <b>portable",
            'class="bar after"',
            "1 op folded",
            "<svg",
        )
    ]
    assert places == sorted(places)
    assert len(shown_rows(dom)) == 1
    [story] = shown_rows(rendered(page, "need*s", "explain"), "explain")
    assert "remove_identities removed it: its readers now read x (Placeholder)" in story
    assert not re.search(r"\b(src|href)=|url\(", page.read_text())


def test_a_huge_diff_stays_small_and_names_stay_text(tmp_path, cli):
    before, after, page = tmp_path / "a.pb", tmp_path / "b.pb", tmp_path / "d.html"
    before.write_bytes(
        sketch(**{HOSTILE: "Odd"}, **{f"n{i}": "Odd" for i in range(100_000)}).SerializeToString()
    )
    after.write_bytes(sketch(n0="Other").SerializeToString())
    assert cli("diff", before, after, "--report", page)[0] == 1
    dom = rendered(page)
    assert page.stat().st_size < 1_000_000
    assert (len(shown_rows(dom)), "100,000 removed" in dom) == (200, True)
    assert ("&lt;img src=x" in dom, "<img" in dom) == (True, False)


def test_a_batch_puts_its_failures_first(tmp_path, cli, server):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.pb").write_bytes(of_x(tf.tanh).SerializeToString())
    (tmp_path / "in/<b>.pb").write_bytes(b"")
    cli(
        "batch",
        tmp_path / "in",
        "-o",
        tmp_path / "out",
        "--server",
        server,
        "--report",
        tmp_path / "b.html",
    )
    dom = rendered(tmp_path / "b.html")
    assert "1 of 2 models failed" in dom
    assert "&lt;b&gt;.pb" in shown_rows(dom)[0]


def test_each_kind_of_change_is_drawn_once(tmp_path, cli, server):
    def layers(x):
        tf.sin(x)  # Nothing needs it.
        for _ in range(4):
            x = tf.tanh(tf.identity(x))
        return x

    (tmp_path / "m.pb").write_bytes(of_x(layers).SerializeToString())
    flags = "-p", "inference", "--outputs", "y", "--report", tmp_path / "r.html", "--server", server
    assert cli("rewrite", tmp_path / "m.pb", "-o", tmp_path / "o.pb", *flags)[0] == 0
    titles = re.findall(r"<figcaption[^>]*>(.*?)<", (tmp_path / "r.html").read_text())
    assert 1 <= len(titles) <= 2 and "Sin" not in titles
