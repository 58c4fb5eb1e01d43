"""One forward pass through a model that has no weights, reading each weight as it is used."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from isotrain import Row, Run

# For a run that trained without int8, whose data may no longer exist. Outliers depend on the model
# far more than on the text, so any varied text finds them. Changing this text changes results.
FALLBACK_TEXT = """\
The ferry left the harbour at 6:40, twenty minutes late, and by noon the coast was out of sight.
"Will it rain?" asked the girl. Her grandfather looked west, shrugged, and went on mending his net.

Question: A tank holds 1,250 litres and loses 8% of its water each day. How much is left on Friday?
Answer: Multiply by 0.92 once for each day. After three days, about 973 litres remain.

def median(values: list[float]) -> float:
    ordered = sorted(values)
    middle = len(ordered) // 2
    return ordered[middle] if len(ordered) % 2 else (ordered[middle - 1] + ordered[middle]) / 2

Plants turn light, water and carbon dioxide into sugar, and give off oxygen as they do. The process
slows in the cold, which is one reason why forests in the far north grow so little in a year.

To make the soup:
1. Fry two onions in butter until they are soft.
2. Add the lentils, a bay leaf and the stock, then simmer for half an hour.
3. Season well, and serve with bread.

{"order": 40917, "items": [{"name": "lamp", "price": 24.5}], "paid": true, "note": null}

Dear tenant, the heating will be off on 3 March while the boiler is replaced. We apologise for the
inconvenience. Le train pour Lyon part à huit heures. Der Zug nach Bern fährt um acht Uhr ab.
"""


def calibration_inputs(run: Run, tokens: int) -> dict[str, Any]:
    """The model's arguments for a batch of about this many tokens."""
    rows = [_fallback_row(run, tokens)] if run.data is None else _spread(run.data.train, tokens)
    batch = run.collate(rows)
    # An encoder-decoder makes its decoder's input from the labels.
    labels = {"labels": batch.labels} if run.description.config.is_encoder_decoder else {}
    return {**batch.inputs, **labels, "use_cache": False}


def _spread(train: Any, tokens: int) -> list[Row]:
    """Rows spread evenly over the data: as many as fit once padded, and at least one."""

    def indices(count: int) -> Any:
        return np.arange(count) * len(train) // count

    count = min(len(train), tokens)
    while count > 1 and count * (longest := int(train.lengths(indices(count)).max())) > tokens:
        count = max(count // 2, tokens // longest)
    return [train.row(int(index)) for index in indices(count)]


def _fallback_row(run: Run, tokens: int) -> Row:
    config, tokenizer = run.description.config.get_text_config(), run.tokenizer
    if tokenizer is None:
        ids = list(FALLBACK_TEXT.encode())
    else:
        ids = tokenizer(FALLBACK_TEXT, verbose=False)["input_ids"]
    most = min(tokens, getattr(config, "max_position_embeddings", None) or tokens)
    row = np.array(ids[:most], dtype=np.int64) % config.vocab_size
    return Row(row, row)


class _ReadOnUse(TorchFunctionMode):
    """Hands each operation real values in place of parameters, and keeps none of them."""

    def __init__(
        self,
        model: nn.Module,
        read: Callable[[Tensor], Tensor],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.read, self.device, self.dtype = read, device, dtype
        self.buffers = {id(buffer) for buffer in model.buffers()}
        self.reads: Counter[int] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], nn.Parameter):
            asked = getattr(getattr(func, "__self__", func), "__name__", "")
            if asked in ("device", "dtype"):
                return getattr(self, asked)
            if asked in ("shape", "size", "ndim", "dim", "requires_grad", "is_floating_point"):
                return func(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, self._real, (args, kwargs))
        return func(*args, **kwargs)

    def _real(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            return tensor.to(self.device) if id(tensor) in self.buffers else tensor
        self.reads[id(tensor)] += 1
        value = self.read(tensor) if tensor.is_meta else tensor.detach()
        return value.to(self.device, self.dtype if tensor.is_floating_point() else tensor.dtype)


def observe(
    model: nn.Module,
    layers: Mapping[str, nn.Module],
    inputs: Mapping[str, Any],
    read: Callable[[Tensor], Tensor],
    device: torch.device,
    dtype: torch.dtype,
    visit: Callable[[str, Tensor], None],
) -> set[str]:
    """Call `visit(name, input rows)` as each layer is first reached.

    Returns the layers whose weights the model also uses without calling them.
    """
    mode = _ReadOnUse(model, read, device, dtype)
    calls: Counter[str] = Counter()

    def hook(name: str) -> Callable[..., None]:
        def before(_: nn.Module, args: Any, kwargs: Any) -> None:
            calls[name] += 1
            x = args[0] if args else next(iter(kwargs.values()))
            if calls[name] == 1 and x.numel():
                with torch._C.DisableTorchFunction():
                    visit(name, x.reshape(-1, x.shape[-1]))

        return before

    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        inputs = {**inputs, "logits_to_keep": 1}
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_pre_hook(hook(name), with_kwargs=True))
        with torch.no_grad(), mode:
            model.eval()(**inputs)
    # A tied weight is read for its other modules too, which keep it in floating point.
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    return {
        name
        for name, layer in layers.items()
        if mode.reads[id(layer.weight)] > calls[name] and owners[id(layer.weight)] == 1
    }
