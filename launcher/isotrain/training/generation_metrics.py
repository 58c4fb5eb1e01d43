"""`eval.metrics`: generates a reply to each held-out prompt, and scores it against the data's."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from isotrain.config.metrics import Metric, metrics_of
from isotrain.config.schema import Config
from isotrain.data.rows import Rows
from isotrain.model.description import ModelDescription
from isotrain.model.generation import Decoding
from isotrain.model.prompts import Prompt, check_takes_prompts, plain_text, prompt_and_reply
from isotrain.runtime.decoding import generate
from isotrain.runtime.run import Run
from isotrain.support.errors import PluginError, UserError

_FEWEST_TOKENS = 128


class _Case(NamedTuple):
    prompt: Prompt
    reply: list[int]
    is_cut: bool  # by data.seq_len

    def texts(self, answer: list[int], description: ModelDescription) -> tuple[str, str]:
        """The answer's and the reference's text. If the reference is cut, so is the answer."""
        if self.is_cut:
            special = set(description.tokenizer.all_special_ids)
            ordinary = [token for token in answer if token not in special]
            answer = ordinary[: sum(token not in special for token in self.reply)]
        return plain_text(answer, description), plain_text(self.reply, description)


def check_generation_metrics(
    config: Config, description: ModelDescription, sets: Mapping[str, Rows]
) -> None:
    if not config.eval.metrics:
        return
    try:
        check_takes_prompts(description)
    except UserError as error:
        raise UserError(f"eval.metrics: {error}") from None
    task = description.task
    lacks_replies = task.takes_tokens or (task.takes_scores and not task.has_rollout)
    if lacks_replies or task.examples_per_row > 1:
        raise UserError(
            f"eval.metrics needs one right reply to each prompt, which task={task.name}"
            " does not have. Remove it."
        )
    for name, rows in sets.items():
        if not any(_cases(rows, config, description)):
            raise UserError(
                f"eval.metrics needs prompts with replies, and {f'data.eval.{name}'.rstrip('.')} "
                "has none. Give chats or pairs, or remove eval.metrics."
            )


def generation_metrics(run: Run, sets: Mapping[str, Rows]) -> dict[str, float]:
    """Each metric over all the sets, and over each named one. Every rank must call this."""
    options, description = run.config.eval, run.description
    if not options.metrics:
        return {}

    def between_batches() -> None:
        run.phase(f"step {run.step}, generating for eval.metrics")
        run.raise_if_signalled()

    pairs: dict[str, list[tuple[str, str]]] = {"": []}
    for name, rows in sets.items():
        cases = list(islice(_cases(rows, run.config, description), options.scored))
        longest = max((len(case.reply) for case in cases), default=0)
        most = options.max_tokens or max(_FEWEST_TOKENS, 2 * longest)
        decoding = Decoding(most, batch=options.generation_batch)
        answers = generate(run, [case.prompt for case in cases], decoding, (), between_batches)
        texts = [
            case.texts(answer.token_ids, description)
            for case, answer in zip(cases, answers, strict=True)
        ]
        pairs[""] += texts
        if name:
            pairs[name] = texts
    return {
        f"eval_{key}/{name}".rstrip("/"): _score(key, metric, texts)
        for key, metric in metrics_of(run.config).items()
        for name, texts in pairs.items()
        if texts
    }


def _cases(rows: Rows, config: Config, description: ModelDescription) -> Iterator[_Case]:
    for index in range(len(rows)):
        for example in rows.row(index).examples():
            try:
                case = prompt_and_reply(example, description)
            except UserError as error:
                raise UserError(f"eval.metrics: {rows.origin(index)}: {error}") from None
            # Packing unlabels a text's first token, which would look like a one-token prompt.
            shortest_prompt = 2 if config.data.pack else 1
            if case and len(case[0].ids) >= shortest_prompt:
                yield _Case(*case, is_cut=len(example.labels) == config.data.seq_len)


def _score(name: str, metric: Metric, pairs: list[tuple[str, str]]) -> float:
    texts, references = map(list, zip(*pairs, strict=True))
    try:
        return float(metric.score(texts, references))
    except Exception as error:
        raise PluginError(f"The metric {name} failed: {type(error).__name__}: {error}") from error
