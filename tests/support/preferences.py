"""Small files of pairs and of judged replies."""

from support.corpus import save_records

PAIRS = [
    {
        "prompt": f"After {7**n % 1009}:",
        "chosen": f" {n}" * (1 + n % 3),
        "rejected": " no" * (1 + n % 2),
    }
    for n in range(17)
]
JUDGED = [
    {
        "prompt": pair["prompt"],
        "completion": pair["chosen" if n % 3 else "rejected"],
        "label": n % 3 > 0,
    }
    for n, pair in enumerate(PAIRS)
]


def task_and_data(folder, task):
    """Twelve records to train on, and five held out."""
    records = JUDGED if task == "kto" else PAIRS
    train = save_records(folder / "train.jsonl", records[:12])
    held_out = save_records(folder / "eval.jsonl", records[12:])
    return [f"task={task}", f"data.train={train}", f"data.eval={held_out}"]
