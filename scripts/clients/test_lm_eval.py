"""lm-evaluation-harness: Belay's log-likelihoods against those of its own `hf` back end."""

import json
from pathlib import Path
from typing import Any

import lm_eval
from conftest import Server
from lm_eval.tasks import TaskManager

# Both sides compute in float32, and differ only in the order of their sums.
TOLERANCE = 1e-3

# The first choice is the right one.
QUESTIONS = {
    "The capital of France is": ["Paris", "a kind of cheese", "Lima"],
    "One, two, three, four,": ["five, six", "nine", "blue"],
    "When water gets cold enough, it turns into": ["ice", "steam", "a bicycle"],
    "A week has seven": ["days", "months", "légumes 🥕"],
    "def add(a, b):\n    return": ["a + b", "a - b", "None"],
}


def write_task(folder: Path) -> None:
    data = folder / "questions.jsonl"
    data.write_text(
        "".join(
            json.dumps({"text": q, "choices": c}) + "\n" for q, c in QUESTIONS.items()
        )
    )
    task = {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(data)},
            "cache_dir": str(folder / "cache"),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [
            {"metric": "acc", "aggregation": "mean", "higher_is_better": True}
        ],
    }
    (folder / "endings.yaml").write_text(json.dumps(task))


def score(folder: Path, backend: str, **arguments: Any) -> list[tuple[float, bool]]:
    """Returns each choice's log-likelihood, and whether it is the greedy continuation."""
    tasks = TaskManager(include_path=str(folder), include_defaults=False)
    results = lm_eval.simple_evaluate(
        model=backend,
        model_args=arguments,
        tasks=["endings"],
        task_manager=tasks,
        batch_size=4,
        device="cpu",
        bootstrap_iters=0,
    )
    return [
        choice
        for sample in results["samples"]["endings"]
        for choice in sample["filtered_resps"]
    ]


def test_log_likelihoods_match_the_hf_back_end(server: Server, tmp_path: Path) -> None:
    write_task(tmp_path)
    expected = score(tmp_path, "hf", pretrained=server.model, dtype="float32")
    actual = score(
        tmp_path,
        "local-completions",
        model=server.model,
        base_url=f"{server.url}/v1/completions",
        tokenizer_backend="huggingface",
        max_length=1024,
    )

    assert len(actual) == len(expected) == sum(map(len, QUESTIONS.values()))
    worst = max(abs(a[0] - e[0]) for a, e in zip(actual, expected, strict=True))
    print(f"largest difference in log-likelihood: {worst:.1e}")
    assert worst < TOLERANCE
    assert [greedy for _, greedy in actual] == [greedy for _, greedy in expected]
    assert {greedy for _, greedy in expected} == {True, False}
