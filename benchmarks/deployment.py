"""How many nodes the `inference` preset and Grappler leave of frozen Keras 3 models."""

import graphwright
from graphwright_protos.v1.report_pb2 import Verification
from tests.keras_models import MODELS, after_grappler, frozen, node_count, unfolded


def verdict(verification):
    return Verification.Verdict.Name(verification.verdict).removeprefix("VERDICT_").lower()


def main():
    print("| Model | Nodes | After `inference` | After Grappler | Scales and shifts left |")
    print("| --- | --- | --- | --- | --- |")
    for name in MODELS:
        graph_def = frozen(name)
        result = graphwright.rewrite(graph_def, "inference", outputs=["Identity"])
        stock = after_grappler(graph_def)
        stock_check = graphwright.verify(graph_def, stock, outputs=["Identity"])
        print(
            f"| {name} | {node_count(graph_def)} "
            f"| {node_count(result.model)}, {verdict(result.report.verification)} "
            f"| {node_count(stock)}, {verdict(stock_check)} | {len(unfolded(result.model))} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
