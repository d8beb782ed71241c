"""The share of real models that is verified with no flags, from the folder GRAPHWRIGHT_CORPUS."""

import csv
from collections import Counter

import graphwright
from graphwright_protos.v1.report_pb2 import Verification
from tests.support import corpus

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


def main():
    if corpus.ROOT is None:
        print("GRAPHWRIGHT_CORPUS is not set.")
        return
    with (corpus.ROOT / "MANIFEST.tsv").open(encoding="utf-8") as manifest:
        rows = list(csv.DictReader(manifest, delimiter="\t"))
    counts = Counter()
    for row in rows:
        pipeline = None if row["kind"].startswith("hlo") else "inference"
        verdict, seconds, said = verdict_on(corpus.ROOT / row["path"], pipeline)
        counts[verdict] += 1
        print(f"{row['path']:70} {verdict:14} {seconds:5.1f} s  {said:.300}", flush=True)
    print(f"Of {len(rows)} models: {dict(counts)}")


if __name__ == "__main__":
    main()
