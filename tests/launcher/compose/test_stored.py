from isotrain.compose.compose import compose
from isotrain.compose.stored import MODEL_KEYS, config_for_use
from isotrain.config.convert import saved_text
from support.plugin_packages import install, write


def test_a_plugin_with_a_required_option_can_be_turned_off(tmp_path, monkeypatch):
    install(monkeypatch, tmp_path, "needy", "@dataclass\nclass Options:\n    size: int")
    write(tmp_path / "run/config.yaml", saved_text(compose([])))
    config = config_for_use(tmp_path / "run", ["plugins.needy.enabled=false"], MODEL_KEYS)
    assert "needy" not in config.plugins
