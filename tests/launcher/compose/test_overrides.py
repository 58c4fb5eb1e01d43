import subprocess
import sys

import pytest

from isotrain.cli.main import main
from isotrain.compose.compose import compose
from isotrain.config.convert import flatten
from isotrain.config.keys import core_keys
from isotrain.config.suggest import OTHER_NAMES
from support.plugin_packages import refusal


def test_no_arguments_mean_the_tiny_recipe():
    config = compose([])
    assert config == compose(["recipe=tiny"])
    assert (config.model.tokenizer, config.model.pretrained) == ("bytes", False)


def test_a_model_name_alone_takes_only_the_schemas_defaults():
    config = compose(["model.name=org/model", "data.train=a.txt"])
    assert (config.model.pretrained, config.model.config, config.model.tokenizer) == (
        True,
        {},
        None,
    )
    assert (config.train.steps, config.run.name) == (None, "model")


@pytest.mark.parametrize(
    "text",
    [
        *("2024_01", "1.10", "007", "off", "true", "1e5", "12:30:00", "~/x", "a=b", "a,b"),
        *("copy (1).txt", "part[0-9].txt", "[ab]*.txt", "é 語", "it's", "{x}", "a\\b", "x #y"),
    ],
)
def test_text_is_taken_as_typed(text):
    config = compose([f"run.name={text}", f"run.sample='{text}'", f"data.train={text}"])
    assert (config.run.name, config.run.sample, config.data.train) == (text, text, text)
    assert type(config.run.name) is str


def test_values_take_their_keys_types():
    expected = {
        "optimizer.lr=2e-5": 2e-5,
        "optimizer.betas=[0.8, .95]": [0.8, 0.95],
        "train.steps=1_000": 1000,
        "train.global_batch=1e2": 100,
        f"train.seed={2**63 - 1}": 2**63 - 1,
        "train.clip=null": None,
        "train.compile=True": True,
        "train.micro_batch=auto": "auto",
        "run.tensorboard=off": False,
        "run.sample=[x]": "[x]",
        'run.name="null"': "null",
        "data.eval=0.1": 0.1,
        "data.train=[007,é.txt,'a,b',{path:c[0-9].txt,weight:2}]": [
            *("007", "é.txt", "a,b"),
            {"path": "c[0-9].txt", "weight": 2},
        ],
        "model.add_tokens=[<|a|>,1]": ["<|a|>", "1"],
        "model.config.rms_norm_eps=1e-6": 1e-6,
        "+model.config.tie_word_embeddings=false": False,
        "++model.config.note='5'": "5",
        "model.config.rope.type=no": "no",
    }
    flat = flatten(compose(list(expected)))
    for word, value in expected.items():
        found = flat[word.partition("=")[0].lstrip("+")]
        assert (found, type(found)) == (value, type(value)), word


def test_a_mapping_merges_and_a_tilde_goes_back_to_the_default():
    config = compose(["model.config={hidden_size:32}", "~data.eval", "~optimizer.lr"])
    assert (config.model.config["hidden_size"], config.model.config["model_type"]) == (32, "llama")
    assert (config.data.eval, config.optimizer.lr) == (None, 5e-5)


def test_a_value_may_change_shape():
    assert compose(["data.eval.a=a.txt"]).data.eval == {"a": "a.txt"}
    assert compose(["data.eval.a=a.txt", "data.eval=[b.txt]"]).data.eval == ["b.txt"]


@pytest.mark.parametrize(
    ("words", "length"),
    [
        (["train.epochs=2"], (None, 2)),
        (["train.epochs=2", "train.steps=5"], (5, None)),
        (["train.steps=5", "train.epochs=2", "train.steps=null"], (None, 2)),
    ],
)
def test_the_last_of_steps_and_epochs_wins(words, length):
    train = compose(words).train
    assert (train.steps, train.epochs) == length


def test_interpolation_sees_defaults_and_the_environment(monkeypatch):
    monkeypatch.setenv("STEPS", "12")
    words = ["train.steps=${oc.env:STEPS}", "eval.every=${checkpoint.keep}", "optimizer.lr=2e-5"]
    config = compose([*words, "run.dir=runs/${optimizer.lr}", "run.sample=\\${x}"])
    assert (config.train.steps, config.eval.every) == (12, 2)
    assert (config.run.dir, config.run.sample) == ("runs/2e-5", "${x}")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("train.stepz=2", "train.stepz is not a key. Did you mean train.steps?"),
        ("+train.stepz=2", "Did you mean train.steps?"),
        ("++trian.steps=2", "Did you mean train.steps?"),
        ("~train.stepz", "is not set"),
        ("lr=1", "Did you mean optimizer.lr?"),
        ("train.lr=1", "Did you mean optimizer.lr?"),
        ("train.learning_rate=1", "Did you mean optimizer.lr?"),
        ("gradient_accumulation_steps=4", "rows per step"),
        ("gradient_checkpointing=true", "A plugin does this"),
        ("deepspeed=ds.json", "Use deepspeed_file=ds.json"),
        ("checkpoint.k=1", "Did you mean checkpoint.keep?"),
        ("--learning_rate=1", "optimizer.lr=VALUE"),
        ("recipes=tiny", "Did you mean recipe?"),
        ("job.yaml", "Did you mean recipe=job.yaml?"),
        ("checkpoint.zzz=1", "checkpoint has every"),
        ("train=5", "train is a section"),
        ("train.steps.x=5", "train.steps={x:5} is not valid"),
        ("train.steps=2.5", "Use a whole number or null"),
        ("train.steps=true", "Use a whole number"),
        ("train.steps=0", "at least 1"),
        ("train.compile=flase", "Use true or false"),
        ("train.precision=fp8", "Use auto, fp32, bf16 or fp16"),
        ("optimizer.lr=nan", "Use a number"),
        ("optimizer.lr=1e999", "Use a number"),
        ("optimizer.lr=1,2", "add -m"),
        ("optimizer.betas=[0.9]", "a list of 2"),
        ("optimizer.betas=[0.9,1]", "below 1"),
        ("optimizer=adam", "Use adamw, adamw_8bit, muon or sgd"),
        ("optimizer=sgd optimizer.eps=1", "optimizer=sgd has no optimizer.eps"),
        ("optimizer.eps=1 optimizer.name=sgd", "optimizer=sgd has no optimizer.eps"),
        ("run.name=${nothing}", "run.name: Interpolation key 'nothing' not found"),
        ("run.name=${", "run.name"),
        ("recipe=tinny", "Did you mean tiny?"),
        ("recipe=tiny recipe=shakespeare", "more than once"),
        ("recipe=null", "No model is named"),
        ("model.pretrained=true", "no weights to load"),
        ("hydra.run.dir=x", "Use run.dir"),
        ("hydra.nothing=1", "Hydra refuses"),
        ("schedule.min_lr=1", "is above optimizer.lr"),
        ("cluster.hosts=2 cluster.host_rank=2", "cluster.host_rank=2"),
        ("cluster.devices=3 parallel.tensor=2", "needs a multiple of 2 ranks"),
        ("cluster.devices=2 parallel.pipeline=2 parallel.zero=2", "parallel.zero=0 or 1"),
        ("cluster.devices=2 parallel.tensor=2 parallel.zero=3", "parallel.zero=0, 1 or 2"),
        ("parallel.sequence=true", "Set parallel.tensor"),
        ("parallel.offload=optimizer", "Set parallel.zero=1"),
        ("parallel.offload=all parallel.zero=2", "Set parallel.zero=3"),
        ("cluster.devices=2 parallel.pipeline=2 parallel.offload=optimizer", "Drop one"),
        ("cluster.hosts=2 cluster.address=a:1 run.dir=${now:%H-%M-%S}", "run.dir reads the clock"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(words, expected):
    assert expected in refusal(*words.split())


def test_all_mistakes_come_together():
    lines = refusal("train.stepz=2", "optimizer.lr=x", "parallel.sequence=true").splitlines()
    keys = ["train.stepz", "optimizer.lr=x", "parallel.sequence=true"]
    assert [line.split()[0] for line in lines] == keys


def test_a_mistake_causes_no_false_second_message():
    assert len(refusal("devices=2", "parallel.tensor=2").splitlines()) == 1


def test_other_tools_names_lead_to_real_keys():
    assert set(OTHER_NAMES.values()) <= set(core_keys())


def test_a_typo_waits_for_hydra_only_where_there_is_a_defaults_list():
    code = (
        "import sys\nfrom isotrain.cli.main import main\n"
        "assert main(['train', 'train.stepz=1']) == 2\n"
        "assert not {'hydra', 'omegaconf', 'pydantic'} & set(sys.modules)\n"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("key", ["recipe", "deepspeed_file", "plugins.mine.file", "--config-dir"])
def test_a_tilde_that_names_no_user_is_part_of_the_path(key):
    assert "~no-such-user/a.yaml" in refusal(f"{key}=~no-such-user/a.yaml")


@pytest.mark.parametrize("command", ["compare {}", "export {} out", "data model.name={}"])
def test_a_tilde_that_names_no_user_stays_in_a_commands_paths(command, capsys):
    assert main(command.format("~no-such-user/a").split()) == 2
    assert "~no-such-user/a" in capsys.readouterr().err
