"""Builds the config that Hydra sees: our values, and its own settings under `hydra`."""

from types import SimpleNamespace
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.utils import create_config_search_path
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from isotrain.compose.layers import Layers
from isotrain.compose.library import data_folder
from isotrain.config.convert import escape, map_text
from isotrain.config.text import Unquoted, read_scalar, read_untyped
from isotrain.support.errors import UserError

# OmegaConf keeps no subclass of str, so a private-use character marks quoted text and `???`.
_QUOTED, _OPEN = "\U0010fffd", "\U0010fffc"
NO_FOLDER = "\U0010fffb"  # stands for the default folder, whose name needs the finished config
LITERAL = "For a literal `${`, write `\\${`."


def load(values: dict[str, Any], layers: Layers) -> DictConfig:
    """`layers` gives the overrides of Hydra's own settings, and the values of `${hydra:...}`."""
    node = map_text(values, _add_marker)
    for key, value in values.get("hydra", {}).items():
        if key != "sweep":  # The values under `sweep` are paths, which must stay text.
            node["hydra"][key] = read_untyped(value)

    # We avoid hydra.compose, whose global state would clash with a caller's own use of Hydra.
    class Loader(ConfigLoaderImpl):
        def _compose_config_from_defaults_list(self, defaults: Any, repo: Any) -> DictConfig:
            config = super()._compose_config_from_defaults_list(defaults, repo)
            config.merge_with(node)
            if getattr(layers.settings.get("run.dir"), "value", None) is None:
                config.hydra.runtime.output_dir = NO_FOLDER
            return config

    setup_globals()
    path: Any = create_config_search_path(f"file://{data_folder() / 'conf'}")
    for folder in layers.library.user_folders:
        path.prepend("user", f"file://{folder}", anchor="schema")
    try:
        config = Loader(path).load_configuration("isotrain", layers.hydra, RunMode.MULTIRUN, False)
    except (HydraException, OmegaConfBaseException) as error:
        if isinstance(cause := error.__cause__, GrammarParseError):
            raise UserError(f"{cause.full_key}: {reason(cause)}. {LITERAL}") from error
        raise UserError(f"Hydra refuses the config: {reason(error)}.") from error
    typed: Any = [
        SimpleNamespace(key_or_group=override.key, input_line=escape(override.word))
        for override in layers.typed
    ]
    job = config.hydra.job
    job.override_dirname = get_overrides_dirname(typed, **job.config.override_dirname)
    job.config_name = escape(layers.recipe.stem) if layers.recipe else None
    config.hydra.overrides.task = [override.input_line for override in typed]
    OmegaConf.update(config, "hydra.runtime.choices", layers.choices, force_add=True)
    return config


def _add_marker(text: str) -> str:
    if isinstance(text, Unquoted):
        return _OPEN if text == "???" else str(text)
    ambiguous = read_scalar(text) != text or text[:1] in ("[", "{") or text == "???"
    return _QUOTED + text if ambiguous else text


def remove_markers(value: str) -> str:
    text = value.replace(_QUOTED, "")
    if _QUOTED in value:
        return text
    return Unquoted("???" if _OPEN in text else text)


def reason(error: BaseException) -> str:
    """The error as one sentence, without the context that Hydra prints for programmers."""
    text = str(error) or str(error.__cause__)
    if "does not support sweep type" in text:
        return "a grid cannot cover an interval. Add hydra/sweeper=optuna, or list the values"
    if "RecursionError" in text:
        return "it leads back to itself, as run.dir does through ${hydra:runtime.output_dir}"
    for kind, name in (("sweeper", "optuna"), ("launcher", "joblib"), ("launcher", "submitit")):
        if f"Could not find 'hydra/{kind}/{name}" in text and f"\t{name}" not in text:
            return f"the {name} {kind} is missing. Run `pip install 'hydra-{name}-{kind}<1.4'`"
    text = text.partition("\n    full_key")[0].partition("Config search path")[0]
    return " ".join(text.split()).rstrip(".")
