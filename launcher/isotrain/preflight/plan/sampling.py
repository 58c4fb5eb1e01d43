"""The memory of a rank while it samples a step's completions."""

from isotrain.model.attention.kv_cache import GROWTH
from isotrain.model.skeleton import DTYPES
from isotrain.preflight.plan.engines import FP32
from isotrain.preflight.plan.workload import Layout, Workload
from isotrain.runtime.batch_sampling import lines_within
from isotrain.runtime.cost import Memory

_LOGIT_COPIES = 5  # logits, scores, log-probabilities, probabilities and their padded blocks


def while_sampling(workload: Workload, layout: Layout, passes: Memory, usable: int) -> Memory:
    """The KV cache counts as activations. Every line is as long as a row, and shares no prompt."""
    text, config = workload.description.config.get_text_config(), layout.config
    heads = getattr(text, "num_key_value_heads", None) or getattr(text, "num_attention_heads", 1)
    width = getattr(text, "head_dim", None)
    width = width or text.hidden_size // getattr(text, "num_attention_heads", 1)
    features = 2 * text.num_hidden_layers * -(-heads // config.parallel.tensor) * width
    line_bytes = workload.length * features * DTYPES[config.train.precision].itemsize
    free = usable - passes.weights - passes.optimizer
    lines = min(layout.most_rows, lines_within(free, line_bytes, workload.facts.device))
    return Memory(
        weights=passes.weights,
        optimizer=passes.optimizer,
        activations=int(GROWTH * lines * line_bytes),
        logits=lines * text.vocab_size * FP32 * _LOGIT_COPIES,
    )
