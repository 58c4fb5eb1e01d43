"""The `train`, `parallel`, `checkpoint`, `eval` and `run` sections."""

from dataclasses import dataclass
from typing import Literal

from isotrain.config.options import Mark, option

# How the examples of a row are kept apart: see docs/gpus.md.
AttentionRoute = Literal["varlen", "by_example", "flash", "mask"]

DEFAULT_MICRO_BATCH = (
    2  # the default rows in a micro-batch, where the number that fits is not measured
)


@dataclass(frozen=True)
class TrainConfig:
    steps: int | None = option(
        None, "Optimizer steps. The last of this, `epochs` and `tokens` wins.", minimum=1
    )
    epochs: float | None = option(None, "Passes over the data. With no length given, one.", above=0)
    tokens: int | None = option(None, "About how many tokens to train on.", minimum=1)
    global_batch: int = option(8, "Rows per optimizer step, over all ranks.", minimum=1)
    micro_batch: int | Literal["auto"] | None = option(
        None,
        "Most rows per forward pass on a rank. `auto` fills each pass with the tokens that fit. "
        f"Default: `auto` on a GPU, and {DEFAULT_MICRO_BATCH} on a CPU.",
        mark=Mark.LAYOUT,
        minimum=1,
    )
    micro_tokens: int | None = option(
        None,
        "Most tokens per forward pass, or one row. The last of this and `micro_batch` wins.",
        mark=Mark.LAYOUT,
        minimum=1,
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto", "`auto` is bf16 on a GPU that has it, fp16 on other GPUs, and fp32 on CPU."
    )
    clip: float | None = option(1.0, "Largest gradient norm; `null` does not clip.", above=0)
    seed: int = option(
        0, "Seeds the weights, the order, noise and dropout.", minimum=0, below=2**63
    )
    exact: bool = option(False, "Give the same weights, bit for bit, on any layout.")
    compile: bool = option(False, "Compile the transformer layers.", mark=Mark.LAYOUT)
    loss: Literal["auto", "chunked", "model"] = option(
        "auto",
        "`chunked` never holds all the logits; `auto` uses it where it equals the model's own.",
        mark=Mark.LAYOUT,
    )
    packed_attention: Literal["auto", "varlen", "by_example", "mask"] = option(
        "auto",
        "How attention keeps a row's examples apart. `auto` takes the first that passes its check.",
        mark=Mark.LAYOUT,
    )
    attention_kernel: Literal["auto", "flash", "cudnn", "FA3", "FA4"] = option(
        "auto",
        "What the `varlen` route runs. `auto` times them at launch, if the rows are long.",
        mark=Mark.LAYOUT,
    )
    non_finite: Literal["stop", "skip"] = option(
        "stop", "What a non-finite loss or gradient does to the run.", mark=Mark.NEITHER
    )

    @property
    def one_row_per_pass(self) -> bool:
        """In exact mode a row's bits must not depend on the rows beside it."""
        return self.exact


@dataclass(frozen=True)
class ParallelConfig:
    zero: int = option(0, "ZeRO stage.", mark=Mark.LAYOUT, minimum=0, maximum=3)
    tensor: int = option(1, "Tensor-parallel degree.", mark=Mark.LAYOUT, minimum=1)
    pipeline: int = option(1, "Pipeline stages.", mark=Mark.LAYOUT, minimum=1)
    sequence: bool = option(
        False, "Shard activations along the sequence between tensor regions.", mark=Mark.LAYOUT
    )
    offload: Literal["none", "optimizer", "parameters", "all"] = option(
        "none", "What to keep in host memory.", mark=Mark.LAYOUT
    )
    context: int = option(1, "Ranks that share each row's tokens.", mark=Mark.LAYOUT, minimum=1)
    expert: int = option(1, "Ranks that share a mixture's experts.", mark=Mark.LAYOUT, minimum=1)

    @property
    def model_parallel_size(self) -> int:
        """How many ranks hold one copy of the model."""
        return self.tensor * self.expert * self.pipeline

    @property
    def obstacle_to_decoding(self) -> str | None:
        """The key of a parallel setting that prevents token-by-token generation, if one is set."""
        if self.pipeline > 1:
            return "parallel.pipeline"
        return "parallel.sequence" if self.sequence else None

    @property
    def offloads_optimizer(self) -> bool:
        return self.offload in ("optimizer", "all")

    @property
    def offloads_parameters(self) -> bool:
        return self.offload in ("parameters", "all")


@dataclass(frozen=True)
class CheckpointConfig:
    every: int | None = option(
        None,
        "Steps between checkpoints. The last step is always saved.",
        mark=Mark.NEITHER,
        minimum=1,
    )
    per_epoch: int | None = option(
        None, "Checkpoints in each epoch, evenly spread.", mark=Mark.NEITHER, minimum=1
    )
    minutes: float | None = option(
        30.0, "Most minutes between checkpoints.", mark=Mark.NEITHER, above=0
    )
    keep: int | Literal["all"] = option(
        2, "Checkpoints to keep, besides those of a stop since.", mark=Mark.NEITHER, minimum=1
    )


@dataclass(frozen=True)
class EvalConfig:
    every: int | None = option(
        None,
        "Steps between evaluations. The last step always evaluates.",
        mark=Mark.NEITHER,
        minimum=1,
    )
    per_epoch: int | None = option(
        None, "Evaluations in each epoch, evenly spread.", mark=Mark.NEITHER, minimum=1
    )
    metrics: list[str] = option(
        [], "Scores of generated replies, such as `[bleu,rouge,exact_match]`.", mark=Mark.NEITHER
    )
    max_tokens: int | None = option(
        None,
        "Most tokens in a generated reply. Default: twice the longest reference, or 128.",
        mark=Mark.NEITHER,
        minimum=1,
    )
    scored: int | None = option(
        None, "Generate for only the first N examples of each set.", mark=Mark.NEITHER, minimum=1
    )
    generation_batch: int | None = option(
        None,
        "Replies that a rank generates at once. Default: those that fit, to 64, or 256 on a GPU.",
        mark=Mark.NEITHER,
        minimum=1,
    )


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = option(
        None, "The run's folder. Default: `runs/NAME-HASH`.", mark=Mark.NEITHER, per_host=True
    )
    name: str | None = option(
        None, "NAME in the default folder. Default: the recipe's or the model's.", mark=Mark.NEITHER
    )
    branch_from: str | None = option(
        None, "A run to go on from. Without `recipe=`, its config is the recipe."
    )
    branch_step: int | None = option(
        None, "The step of that run's checkpoint. Default: its newest.", minimum=1
    )
    branch_place: tuple[int, int] | None = option(
        None, "Set as a branch starts: a step, and the row with which the data goes on after it."
    )
    tensorboard: bool = option(True, "Write TensorBoard events under `logs/`.", mark=Mark.NEITHER)
    sample: str | None = option(
        None, "A prompt that the trained model continues at the end.", mark=Mark.NEITHER
    )
    export: Literal["model", "adapter"] = option(
        "model", "What `model/` holds: the merged model, or only the adapter and the tokenizer."
    )
    savings: bool = option(False, "End with a table of what each plugin saved.", mark=Mark.NEITHER)
