"""The built-in members of `eval.metrics`. Each keeps its library's scale."""

import re
from functools import partial
from statistics import fmean
from types import SimpleNamespace

from isotrain import Metric

_HAN = "\u3400-\u9fff"
# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(rf"[{_HAN}\u3040-\u30ff]|[^\W_{_HAN}\u3040-\u30ff]+")


def _sacrebleu(kind: str, texts: list[str], references: list[str]) -> float:
    import sacrebleu

    return float(getattr(sacrebleu, kind)().corpus_score(texts, [references]).score)


def _rouge(kind: str, texts: list[str], references: list[str]) -> float:
    from rouge_score.rouge_scorer import RougeScorer

    # The library's own tokenizer drops every letter outside a to z.
    words = SimpleNamespace(tokenize=lambda text: _WORD.findall(text.lower()))
    scorer = RougeScorer([kind], tokenizer=words)
    return fmean(score[kind].fmeasure for score in map(scorer.score, references, texts))


def _exact_match(texts: list[str], references: list[str]) -> float:
    return fmean(map(str.__eq__, texts, references))


BLEU = Metric(partial(_sacrebleu, "BLEU"))
CHRF = Metric(partial(_sacrebleu, "CHRF"))
TER = Metric(partial(_sacrebleu, "TER"), goal="min")
ROUGE = Metric(partial(_rouge, "rougeL"))
ROUGE1 = Metric(partial(_rouge, "rouge1"))
ROUGE2 = Metric(partial(_rouge, "rouge2"))
EXACT_MATCH = Metric(_exact_match)
