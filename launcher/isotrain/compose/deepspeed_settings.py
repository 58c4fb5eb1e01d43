"""Translates the DeepSpeed settings that have an Isotrain key, such as the ZeRO stage."""

from collections.abc import Collection
from typing import Any

from isotrain.compose.deepspeed_file import read_deepspeed_file
from isotrain.compose.layers import Setting
from isotrain.config.merging import merged
from isotrain.config.schema import Config
from isotrain.config.sections.training import DEFAULT_MICRO_BATCH
from isotrain.config.validate import show

_OPTIMIZERS = {"adam": "adamw", "adamw": "adamw", "sgd": "sgd"}
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_OFFLOADS = {  # by whether the optimizer and the parameters are offloaded
    (False, False): "none",
    (True, False): "optimizer",
    (False, True): "parameters",
    (True, True): "all",
}


def _without_auto(settings: dict[str, Any]) -> dict[str, Any]:
    """A copy without "auto" values and empty blocks."""
    inner = {k: _without_auto(v) if isinstance(v, dict) else v for k, v in settings.items()}
    return {key: value for key, value in inner.items() if value not in ("auto", {})}


class Translation:
    """Reads `deepspeed.*` over `deepspeed_file`. `chosen` holds the keys that the user set."""

    def __init__(self, config: Config, chosen: Collection[str]) -> None:
        self.config, self.chosen = config, chosen
        file = read_deepspeed_file(config.deepspeed_file) if config.deepspeed_file else {}
        self.settings = _without_auto(merged(file, config.deepspeed))  # what stays DeepSpeed's
        self.sources: dict[str, str] = {}  # each setting that was taken, as the user wrote it
        self.moved: dict[str, Setting] = {}  # by our key
        self.refusals: list[str] = []
        self.move("zero_optimization.stage", "parallel.zero")
        if (context := self.take_checked("sequence_parallel_size", int)) is not None:
            self.set("parallel.context", context, "sequence_parallel_size")
        self.data_parallel = (
            config.replicas * config.parallel.expert // (context or config.parallel.context)
        )
        if (norm := self.take_checked("gradient_clipping", float)) is not None:
            self.set("train.clip", norm or None, "gradient_clipping")
        self.offload()
        self.precision()
        self.batch()
        self.optimizer()
        self.scheduler()
        self.settings = _without_auto(self.settings)

    def take(self, key: str) -> Any:
        """Remove a setting, and return it or None."""
        *blocks, name = key.split(".")
        block: Any = self.settings
        typed: Any = self.config.deepspeed
        for step in blocks:
            block = block.get(step) if isinstance(block, dict) else None
            typed = typed.get(step) if isinstance(typed, dict) else None
        value = block.pop(name, None) if isinstance(block, dict) else None
        self.sources[key] = (
            f"deepspeed.{key}={show(value)}"
            if isinstance(typed, dict) and name in typed
            else f"{key}={show(value)} in {self.config.deepspeed_file}"
        )
        return value

    def take_checked(self, key: str, kind: type) -> Any:
        value = self.take(key)
        if kind is not bool and type(value) in (int, float) and value >= 0 and kind(value) == value:
            return kind(value)
        if value is not None and not (kind is bool and isinstance(value, bool)):
            wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
            return self.refuse(key, f'is not valid. Use {wanted}, or "auto".')
        return value

    def set(self, our_key: str, value: Any, *keys: str) -> None:
        source = " with ".join(self.sources[key] for key in keys)
        self.moved[our_key] = Setting(value, source, "recipe")

    def move(self, key: str, our_key: str) -> None:
        if (value := self.take(key)) is not None:
            self.set(our_key, value, key)

    def refuse(self, key: str, text: str) -> None:
        self.refusals.append(f"{self.sources[key]} {text}")

    def refuse_rest(self, block: str) -> None:
        rest = self.settings.get(block)
        if not isinstance(rest, dict):
            keys = [] if rest is None else [block]
        elif (params := rest.get("params")) and isinstance(params, dict):
            keys = [f"{block}.params.{name}" for name in params]
        else:
            keys = [f"{block}.{name}" for name in rest if name != "params" or params]
        for key in keys:
            self.take(key)
            self.refuse(key, "has no equal in Isotrain. Remove it.")
        self.settings.pop(block, None)

    def offload(self) -> None:
        parallel, keys = self.config.parallel, []
        wanted: dict[str, bool] = {}
        for part in ("optimizer", "param"):
            block = f"zero_optimization.offload_{part}"
            key = f"{block}.device"
            device = self.take(key)
            if device not in (None, "none", "cpu"):
                return self.refuse(key, "is not supported. Use cpu or none.")
            if device is not None:
                wanted[part] = device == "cpu"
                keys.append(key)
            if device == "none":
                self.take(block)
        key = "zero_optimization.cpu_offload"  # DeepSpeed's older name
        if (enabled := self.take_checked(key, bool)) is not None:
            wanted["optimizer"] = enabled or wanted.get("optimizer", False)
            keys.append(key)
        optimizer = wanted.get("optimizer", parallel.offloads_optimizer)
        parameters = wanted.get("param", parallel.offloads_parameters)
        if _OFFLOADS[optimizer, parameters] != parallel.offload:
            self.set("parallel.offload", _OFFLOADS[optimizer, parameters], *keys)

    def precision(self) -> None:
        if "bfloat16" in self.settings:  # DeepSpeed's older name
            self.settings.setdefault("bf16", self.settings.pop("bfloat16"))
        switches = {name: self.take_checked(f"{name}.enabled", bool) for name in ("bf16", "fp16")}
        on = [name for name, enabled in switches.items() if enabled]
        current = self.config.train.precision
        current_kind = "bf16" if current == "auto" else current
        if len(on) > 1:
            self.refuse("bf16.enabled", f"contradicts {self.sources['fp16.enabled']}. Keep one.")
        elif on:
            self.set("train.precision", on[0], f"{on[0]}.enabled")
        elif switches.get(current_kind) is False:
            self.set("train.precision", "fp32", f"{current_kind}.enabled")

    def batch(self) -> None:
        keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        total_key, micro_key, passes_key = keys
        values = {key: self.take_checked(key, int) for key in keys}
        total, micro, passes = values.values()
        given = [key for key in keys if values[key] is not None]
        if total is not None:
            self.set("train.global_batch", total, total_key)
        if micro is not None:
            self.set("train.micro_batch", micro, micro_key)
        if passes is None:
            return
        train, ranks = self.config.train, max(1, self.data_parallel)
        if total is None and "train.global_batch" in self.chosen:
            total = train.global_batch
        if micro is None and (total is None or "train.micro_batch" in self.chosen):
            micro = train.micro_batch or DEFAULT_MICRO_BATCH
            if micro == "auto" and "train.micro_batch" not in self.chosen:
                micro = 1  # The global batch follows from it, and must not depend on the memory.
        if micro == "auto" or passes == 0:
            self.refuse(passes_key, "needs a fixed micro-batch and to be 1 or more. Remove it.")
        elif total is None:
            self.set("train.global_batch", micro * passes * ranks, *given)
        elif micro is None and total % (passes * ranks) == 0:
            self.set("train.micro_batch", total // (passes * ranks), *given)
        elif micro is None or micro * passes * ranks != total:
            stated = f"train.global_batch={total}"
            if total_key in given:
                stated = self.sources[total_key]
            size = f" and micro-batches of {micro}" if micro else ""
            self.refuse(
                passes_key,
                f"contradicts {stated}, on {ranks} data-parallel rank(s){size}."
                ' Set it to "auto": accumulation follows from the batch sizes.',
            )

    def optimizer(self) -> None:
        kind = self.take("optimizer.type")
        if kind is not None and str(kind).lower() not in _OPTIMIZERS:
            self.settings.pop("optimizer")
            fix = "Remove the optimizer block, and use optimizer=adamw, adamw_8bit, muon or sgd."
            return self.refuse("optimizer.type", f"is not supported. {fix}")
        if kind is not None:
            self.set("optimizer.name", _OPTIMIZERS[str(kind).lower()], "optimizer.type")
        for name in ("lr", "betas", "eps", "weight_decay", "momentum"):
            self.move(f"optimizer.params.{name}", f"optimizer.{name}")
        self.take("optimizer.params.torch_adam")  # optimizer=adamw is torch's already
        for name in ("adam_w_mode", "bias_correction"):
            if self.take(key := f"optimizer.params.{name}") not in (None, True):
                self.refuse(key, "is not AdamW, which is the Adam that Isotrain has. Remove it.")
        self.refuse_rest("optimizer")

    def scheduler(self) -> None:
        kind = self.take("scheduler.type")
        if kind is not None and str(kind) not in _SCHEDULES:
            self.settings.pop("scheduler")
            fix = "Remove the scheduler block, and use schedule=cosine, linear, constant or wsd."
            return self.refuse("scheduler.type", f"is not supported. {fix}")
        if kind is not None:
            self.set("schedule.name", _SCHEDULES[kind], "scheduler.type")
        at = "scheduler.params."
        self.move(at + "total_num_steps", "schedule.decay_steps")
        if (peak := self.take_checked(at + "warmup_max_lr", float)) is not None:
            if (stated := self.moved.get("optimizer.lr")) and stated.value != peak:
                self.refuse(at + "warmup_max_lr", f"contradicts {stated.where}. Make them equal.")
            self.set("optimizer.lr", peak, at + "warmup_max_lr")
        if (ratio := self.take_checked(at + "cos_min_ratio", float)) is not None:
            lr = self.moved.get("optimizer.lr")
            rate = lr.value if lr and type(lr.value) is float else self.config.optimizer.lr
            self.set("schedule.min_lr", ratio * rate, at + "cos_min_ratio")
        for name in ("warmup_min_lr", "warmup_min_ratio"):
            if self.take(at + name):
                self.refuse(at + name, "is not supported: warm-up starts from 0. Set it to 0.")
        shape = self.take(at + "warmup_type")
        if (steps := self.take_checked(at + "warmup_num_steps", int)) is not None:
            self.set("schedule.warmup_steps", steps, at + "warmup_num_steps")
        if shape not in (None, "linear") or (steps and shape is None):
            self.refuse(
                at + ("warmup_type" if shape else "warmup_num_steps"),
                "asks for DeepSpeed's logarithmic warm-up, and Isotrain's is linear."
                f" Add deepspeed.{at}warmup_type=linear to accept that.",
            )
        self.refuse_rest("scheduler")
