import json
from pathlib import Path
from typing import NamedTuple

import lm_eval
import numpy as np
import pytest
from datasets import Dataset

from tests.clients.models import SCORED

QUESTIONS = Path(__file__).with_name("questions.jsonl").read_text(encoding="utf-8").splitlines()
TASK = {
    "task": "questions",
    "custom_dataset": lambda **_: {"test": Dataset.from_list([*map(json.loads, QUESTIONS)])},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "Question: {{question}}\nAnswer:",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}


class Run(NamedTuple):
    scores: dict[str, float]
    likelihoods: np.ndarray
    is_greedy: tuple[bool, ...]


def evaluate(model, model_args, **options):
    run = lm_eval.simple_evaluate(model, model_args, tasks=[dict(TASK)], **options)
    scores = {name: run["results"]["questions"][f"{name},none"] for name in ("acc", "acc_norm")}
    choices = [each for sample in run["samples"]["questions"] for each in sample["filtered_resps"]]
    assert len(choices) == 4 * len(QUESTIONS)
    likelihoods, is_greedy = zip(*choices, strict=True)
    return Run(scores, np.array(likelihoods), is_greedy)


@pytest.fixture(scope="module")
def exact(server):
    """The server has downloaded the model."""
    return evaluate("hf", f"pretrained={SCORED},dtype=float32", device="cpu", batch_size=8)


@pytest.mark.parametrize("options", ["", ",batch_size=8,num_concurrent=4"], ids=["lone", "batched"])
def test_scores_match_the_transformers_backend(server, exact, options):
    arguments = f"model={SCORED},base_url={server.url}/v1/completions{options}"
    served = evaluate("local-completions", arguments)
    error = abs(served.likelihoods - exact.likelihoods)
    # The BF16 build rounds a product's inputs.
    assert error.max() < (0.2 if "BF16" in server.ready_message else 0.02)
    assert (served.scores, served.is_greedy) == (exact.scores, exact.is_greedy)
