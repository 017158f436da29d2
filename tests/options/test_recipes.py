from importlib.resources import files
from pathlib import Path

import pytest
import yaml

from align import UserError
from align.options import COMMANDS, AgentOptions, PPOOptions, as_recipe, resolve

SHIPPED = sorted(
    path for kind in ("agents", "bench") for path in Path(str(files("align.recipes")), kind).glob("*.yaml")
)
NEEDED = {"model": "m", "data": "d", "reward": "r"}


def read(text, encoding="utf-8"):
    Path("r.yaml").write_bytes(text.encode(encoding))
    return resolve(PPOOptions, NEEDED | {"recipe": "r.yaml"})


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_every_agents_and_benchmarks_recipe_is_valid_and_survives_being_written_out(path):
    kind = COMMANDS[yaml.safe_load(path.read_bytes())["command"]]
    options = resolve(
        kind, {name: value for name, value in NEEDED.items() if name in kind.model_fields} | {"recipe": path}
    )
    Path("r.yaml").write_text(yaml.safe_dump(as_recipe(options)))
    assert resolve(kind, {"recipe": "r.yaml"}) == options
    if path.parent.name == "agents":
        assert resolve(AgentOptions, {"algorithm": options.algorithm, "env": options.env}) == options


def test_a_tuned_recipe_gives_way_to_the_user():
    given = {"algorithm": "PPO", "env": "CartPole-v1"}
    assert [resolve(AgentOptions, given | extra).gamma for extra in ({}, {"gamma": 0.5}, {"tuned": False})] == [
        0.98,
        0.5,
        0.99,
    ]


def test_values_are_read_by_their_options_type():
    options = read(
        "learning_rate: 1e-5\nreward_label: no\nsheet: 010\nshuffle: No\nvalue_clip: none\nwinner_values: [0, 1]"
    )
    assert (options.learning_rate, options.reward_label, options.sheet) == (1e-5, "no", "010")
    assert (options.shuffle, options.value_clip, options.winner_values) == (False, None, ["0", "1"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_recipes_as_people_save_them(encoding):
    options = read("# café\r\n\r\nBatch-Size: 3\r\nSYSTEM: Sé breve\r\nprecision: FP32\r\n", encoding)
    assert (options.batch_size, options.system, options.precision) == (3, "Sé breve", "fp32")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stesp: 3", "r.yaml: align ppo has no option stesp. Did you mean steps?"),
        ("steps: 3\nSteps: 4", "Steps is given twice"),
        ("steps: [", "r.yaml is not valid YAML"),
        ("steps: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("- steps", "lines of `option: value`"),
        ("command: reward", "a recipe for align reward"),
        ("steps: " + "[" * 5000, "nested too deeply"),
        ("#" * 2**21, "at most 1 MiB"),
    ],
    ids=range(8),
)
def test_a_bad_recipe_is_refused(text, message):
    with pytest.raises(UserError) as caught:
        read(text)
    assert message in str(caught.value)
