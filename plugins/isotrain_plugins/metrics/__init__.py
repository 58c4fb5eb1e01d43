"""The built-in members of `eval.metrics`. Each keeps its library's scale."""

import unicodedata
from functools import partial
from statistics import fmean
from types import SimpleNamespace

from isotrain import Metric

# These scripts put no spaces between words, so each of their characters counts as a word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]\p{M}*"
_WIDE_PUNCTUATION = r"[\u3000-\u303f\uff00-\uff0f\uff1a-\uff20]"


def _composed(texts: list[str]) -> list[str]:
    return [unicodedata.normalize("NFC", text) for text in texts]


def _spaced(texts: list[str]) -> list[str]:
    import regex

    pattern = f"{_UNSPACED}|{_WIDE_PUNCTUATION}"
    return [regex.sub(pattern, r" \g<0> ", text) for text in _composed(texts)]


def _bleu(texts: list[str], references: list[str]) -> float:
    import regex
    import sacrebleu

    # The references choose the tokenizer, so that it is the same at every evaluation.
    with_han = [text for text in references if regex.search(r"\p{Han}", text)]
    chinese = len(with_han) > len(references) / 2
    bleu = sacrebleu.BLEU(tokenize="zh" if chinese else None, force=True)
    return float(bleu.corpus_score(_spaced(texts), [_spaced(references)]).score)


def _ter(texts: list[str], references: list[str]) -> float:
    import sacrebleu

    return float(sacrebleu.TER().corpus_score(_spaced(texts), [_spaced(references)]).score)


def _chrf(texts: list[str], references: list[str]) -> float:
    import sacrebleu

    return float(sacrebleu.CHRF().corpus_score(_composed(texts), [_composed(references)]).score)


def _rouge(kind: str, texts: list[str], references: list[str]) -> float:
    import regex
    from rouge_score.rouge_scorer import RougeScorer

    # The library's own tokenizer drops every letter outside a to z.
    word = regex.compile(r"[\p{L}\p{N}][\p{L}\p{M}\p{N}]*")
    scorer = RougeScorer(
        [kind], tokenizer=SimpleNamespace(tokenize=lambda text: word.findall(text.lower()))
    )
    scores = map(scorer.score, _spaced(references), _spaced(texts))
    return fmean(score[kind].fmeasure for score in scores)


def _exact_match(texts: list[str], references: list[str]) -> float:
    return fmean(map(str.__eq__, _composed(texts), _composed(references)))


BLEU = Metric(_bleu)
CHRF = Metric(_chrf)
TER = Metric(_ter, goal="min")
ROUGE = Metric(partial(_rouge, "rougeL"))
ROUGE1 = Metric(partial(_rouge, "rouge1"))
ROUGE2 = Metric(partial(_rouge, "rouge2"))
EXACT_MATCH = Metric(_exact_match)
