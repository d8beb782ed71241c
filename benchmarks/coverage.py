"""The share of real models that is verified with no flags, from the folder GRAPHWRIGHT_CORPUS."""

import csv
import sys
from collections import Counter

import graphwright
from graphwright_protos.v1.report_pb2 import Verification
from tests import corpus

VERDICTS = {
    Verification.VERDICT_EQUIVALENT: "equivalent",
    Verification.VERDICT_NOT_VERIFIED: "not verified",
}


def verdict_on(path, pipeline):
    try:
        verification = graphwright.rewrite(path, pipeline).report.verification
    except graphwright.GraphwrightError as error:
        return error.reason, 0, error.message
    verdict = VERDICTS[verification.verdict]
    said = list(verification.notes) if verdict == "equivalent" else [verification.reason]
    return verdict, verification.seconds, " ".join(said)


def main(*parts_of_names):
    if corpus.ROOT is None:
        print("GRAPHWRIGHT_CORPUS is not set.")
        return
    with (corpus.ROOT / "MANIFEST.tsv").open(encoding="utf-8") as manifest:
        rows = list(csv.DictReader(manifest, delimiter="\t"))
    rows = [row for row in rows if any(part in row["path"] for part in parts_of_names or [""])]
    for title, pipeline in (("inference", "inference"), ("the default pipeline", None)):
        counts = Counter()
        for row in rows:
            is_hlo = row["kind"].startswith("hlo")
            verdict, seconds, said = verdict_on(
                corpus.ROOT / row["path"], None if is_hlo else pipeline
            )
            counts[verdict] += 1
            print(f"{row['path']:70} {verdict:14} {seconds:5.1f} s  {said:.300}", flush=True)
        print(f"With {title}, of {len(rows)} models: {dict(counts)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
