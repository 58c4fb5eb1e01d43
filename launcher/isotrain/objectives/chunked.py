"""Runs a model's own forward pass with the chunked loss in place of its output layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from isotrain.config.sections.task import Task
from isotrain.data.batches.collate import Loss, MicroBatch
from isotrain.data.rows import IGNORE
from isotrain.distributed.splits.calls import forward_replaced
from isotrain.model.authorship import has_third_party_code, is_altered, written_in
from isotrain.objectives.cross_entropy import Head, cross_entropies, summed_cross_entropy
from isotrain.runtime.hooks import MatrixProduct
from isotrain.support.errors import UserError

# Their hooks gather weights and place tensors, and change no value.
_NEUTRAL_HOOKS = ("deepspeed.", "isotrain.", "transformers.")


def why_not_chunked(model: Any) -> str | None:
    """What keeps this model's loss from being chunked, as far as its structure shows."""
    if reason := _model_obstacle(model):
        return reason
    layer = model.get_output_embeddings()
    if type(layer) is not nn.Linear or set(layer._parameters) != {"weight", "bias"}:
        return "the output layer is not a plain linear layer"
    if is_altered(layer, _NEUTRAL_HOOKS):
        return "a plugin changes the output layer"
    return None


def allows_labelled_loss(model: Any) -> bool:
    """Whether `labelled_loss` suits this decoder: no third party's code changes its output."""
    if _model_obstacle(model):
        return False
    return not any(map(has_third_party_code, model.get_output_embeddings().modules()))


def next_labels(batch: MicroBatch) -> Tensor:
    """The label that each position of a decoder predicts."""
    if batch.part:
        return batch.part.next_labels
    return F.pad(batch.labels[:, 1:], (0, 1), value=IGNORE)


def labelled_loss(
    model: Any, forward: Callable[..., Any], batch: MicroBatch, summed: bool = True
) -> Tensor:
    """The cross-entropy, from an output layer that is called on the labelled positions alone."""
    targets = next_labels(batch).flatten()
    # A filler micro-batch has no labels, so it takes position 0, whose target is IGNORE.
    chosen = torch.nonzero_static(targets != IGNORE, size=max(1, batch.targets), fill_value=0)[:, 0]

    def select(layer: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        return arguments[0].flatten(0, 1).index_select(0, chosen)[None]

    with model.get_output_embeddings().register_forward_pre_hook(select):
        logits = forward(**batch.inputs, use_cache=False).logits[0].float()
    if summed:
        return F.cross_entropy(logits, targets.index_select(0, chosen), reduction="sum")
    losses = F.cross_entropy(logits, targets.index_select(0, chosen), reduction="none")
    return losses.new_zeros(len(targets)).index_copy(0, chosen, losses)


@dataclass(frozen=True)
class ChunkedLoss:
    model: Any
    task: Task
    head: Head
    multiply: MatrixProduct | None = None
    summed: bool = True  # if not, it gives each position's loss
    temperature: float = 1.0

    def __call__(self, forward: Callable[..., Any], batch: MicroBatch) -> Tensor:
        return self._run(forward, batch, self._dummy_output(batch))[0]

    def checked(self, forward: Callable[..., Any], batch: MicroBatch) -> Tensor | None:
        """The loss; None if this model does more to its logits than `head` says.

        The probe's small copy cannot show what depends on the real sizes or on stored values.
        """
        dummy = self._dummy_output(batch)
        sample = dummy[0, 0, ::7]
        sample.copy_(torch.linspace(-200, 200, len(sample)))
        expected = self.head.logits(dummy.clone())
        loss, logits = self._run(forward, batch, dummy)
        if logits is None or logits.shape != expected.shape:
            return None
        return loss if torch.allclose(logits.float(), expected, rtol=1e-5, atol=1e-6) else None

    def _dummy_output(self, batch: MicroBatch) -> Tensor:
        """Stands in for the output layer's result in the rest of the model's forward pass."""
        size = self.model.config.get_text_config().vocab_size
        return torch.zeros(1, 1, size, device=batch.labels.device)

    def _run(
        self, forward: Callable[..., Any], batch: MicroBatch, dummy: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The loss, and the logits that the model computed from the dummy output."""
        layer, inputs, targets = self.model.get_output_embeddings(), batch.inputs, batch.labels
        if self.task.aligned:
            targets = next_labels(batch)
        elif self.task.encoder_decoder:
            inputs = {**inputs, "decoder_input_ids": self._decoder_inputs(targets)}
        losses: list[Tensor] = []

        # ZeRO-3 holds the whole weight only inside the layer's own forward pass.
        def loss_of(hidden: Tensor) -> Tensor:
            if hidden.shape[:-1] != targets.shape or losses:
                raise ValueError("the output layer does not see each position once")
            shard = getattr(layer, "vocabulary_shard", None)
            head = self.head.at_temperature(self.temperature)
            given = (hidden, layer.weight, layer.bias, targets, batch.targets, head, shard)
            if not self.summed:
                return cross_entropies(*given, self.multiply)
            return summed_cross_entropy(*given, self.multiply, criterion=batch.criterion)

        def keep_loss(module: nn.Module, args: Any, loss: Tensor) -> Tensor:
            losses.append(loss)
            return dummy

        def return_loss(module: nn.Module, args: Any, output: Any) -> Any:
            loss = losses[0]
            if self.head.auxiliary:
                loss = loss + output.aux_loss.float() * (self.head.auxiliary * batch.targets)
            return type(output)(loss=loss, logits=output.logits)

        # The loss passes through DeepSpeed's hooks on both outputs, which start its backward pass.
        with (
            forward_replaced(layer, loss_of),
            layer.register_forward_hook(keep_loss),
            self.model.register_forward_hook(return_loss, prepend=True),
        ):
            output = forward(**inputs, use_cache=False)
        return output.loss, output.logits

    def _decoder_inputs(self, labels: Tensor) -> Tensor:
        if hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
            return self.model.prepare_decoder_input_ids_from_labels(labels)
        config = self.model.config
        shifted = F.pad(labels[:, :-1], (1, 0), value=config.decoder_start_token_id)
        return shifted.masked_fill(shifted == IGNORE, config.pad_token_id)


class CheckedOnce:
    """The chunked loss, if the first micro-batch confirms what the probe found."""

    def __init__(
        self, chunked: ChunkedLoss, fall_back: Callable[[str], Loss], device: torch.device
    ) -> None:
        self._chunked, self._fall_back, self._device = chunked, fall_back, device
        self._chosen: Loss | None = None

    def __call__(self, forward: Callable[..., Any], batch: MicroBatch) -> torch.Tensor:
        if self._chosen is None:
            reason = why_not_chunked(self._chunked.model)  # a plugin may have added hooks since
            if reason is None and (loss := self._try(forward, batch)) is not None:
                self._chosen = self._chunked
                return loss
            reason = reason or "the model changes its logits after the output layer"
            self._chosen = self._fall_back(reason)
        return self._chosen(forward, batch)

    def _try(self, forward: Callable[..., Any], batch: MicroBatch) -> torch.Tensor | None:
        """If the check fails, the random state is restored for the pass that the fallback runs."""
        generators = [torch.default_generator]
        if self._device.type == "cuda":
            generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
        states = [generator.get_state() for generator in generators]
        loss = self._chunked.checked(forward, batch)
        if loss is None:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
        return loss


def chunks_refused(reason: str) -> UserError:
    return UserError(f"train.loss=chunked cannot work here: {reason}. Use auto or model.")


def fallback_note(reason: str) -> str:
    return f"The model's own loss is used, which holds all the logits: {reason}."


def _model_obstacle(model: Any) -> str | None:
    if not isinstance(model, PreTrainedModel) or not written_in(type(model), ("transformers",)):
        return "a plugin replaced the model"
    if "_loss_function" in vars(model) or is_altered(model, _NEUTRAL_HOOKS):
        return "a plugin changes the model's output"
    return None
