"""Text scores count words in every script."""

import pytest
import sacrebleu

from isotrain_plugins import metrics

# In each, the last of eight words or characters is wrong.
NEARLY = {
    "Chinese": ("今天的天气非常坏", "今天的天气非常好"),
    "Japanese": ("きょうはいいてき", "きょうはいいてん"),
    "Thai": ("กขคงจฉชญ", "กขคงจฉชซ"),
    "Hindi": ("मैं आज सुबह बाज़ार से ताज़ा आम लाई", "मैं आज सुबह बाज़ार से ताज़ा आम लाया"),
    "English": ("we all went down to the big lake", "we all went down to the big house"),
}


@pytest.mark.parametrize("script", NEARLY)
def test_one_wrong_word_in_eight_costs_the_same_in_every_script(script):
    text, reference = ([sentence] for sentence in NEARLY[script])
    assert metrics.BLEU.score(text, reference) == pytest.approx(100 * (4 / 8) ** (1 / 4))
    assert metrics.TER.score(text, reference) == pytest.approx(100 / 8)
    assert metrics.ROUGE1.score(text, reference) == pytest.approx(7 / 8)


def test_chinese_has_sacrebleus_own_score():
    text, reference = ["他说：“GPT-4 很好。”我同意。"], ["他说：“GPT-4 很强。”我同意。"]  # noqa: RUF001
    expected = sacrebleu.BLEU(tokenize="zh").corpus_score(text, [reference]).score
    assert metrics.BLEU.score(text, reference) == pytest.approx(expected)


def test_an_accent_counts_alike_however_it_is_composed():
    text, reference = ["un cafe\u0301 au lait"], ["un caf\xe9 au lait"]
    scores = [metric.score(text, reference) for metric in (metrics.EXACT_MATCH, metrics.CHRF)]
    assert scores == [1, 100]
