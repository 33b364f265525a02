"""pyproject.toml's table, and the options and variables that have a syntax of their own. Nothing is started."""

import re
from pathlib import Path

from fuzz import campaign, mutations

from samebits.cli.guarantees import asked_guarantee
from samebits.cli.output import require_outputs
from samebits.cli.settings import load_settings, parse_size
from samebits.diagnose.catalogue import load_catalogue
from samebits.model.pins import parse_pins
from samebits.watch.drills import parse_drill
from samebits.watch.launchers import Shape, Torchrun
from samebits.watch.meeting import SECRET_VARIABLE, find_meeting

TABLES = [
    {"guarantee": "world-size", "nproc": [1, 2], "steps": 5, "timeout": 1.5, "pin": ["all"], "keep": ["data"]},
    {"versus": "python old.py 'a b'", "store": "~/runs", "store-limit": "2G", "html": "page.html", "quiet": True},
    {"vary": "threads,isa", "signatures": [], "max-restarts": 3, "hang-timeout": 60, "store": "runs", "memory": 4096},
    {"guarantee": "resume", "resume-with": "--resume {checkpoint}", "signatures": "site.toml", "nproc": "1,2"},
]


def as_toml(value):
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    return repr(value) if isinstance(value, float) else mutations.as_json(value).decode()


def test_the_table(tmp_path):
    def harness(rng):
        table = rng.choice(TABLES)
        table = {key: mutations.of_tree(rng, value) if rng.random() < 0.2 else value for key, value in table.items()}
        text = "[tool.samebits]\n" + "".join(f"{key} = {as_toml(value)}\n" for key, value in table.items())
        data = text.encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"]))
        Path("pyproject.toml").write_bytes(mutations.of_text(rng, data) if rng.random() < 0.3 else data)
        Path("site.toml").touch()
        settings = load_settings({})
        assert not re.search(r"=nan\b", repr(settings))
        asked_guarantee(settings, {"guarantee": None}, ["torchrun"]), parse_pins(settings.pin)
        require_outputs(settings), settings.open_store().exists(), load_catalogue(settings.signature_files)

    campaign.run(harness, tmp_path, 80)


def test_options_and_variables(tmp_path):
    def harness(rng):
        def typed(text):
            data = mutations.of_text(rng, text.encode()) if rng.random() < 0.4 else text.encode()
            return data.replace(b"\0", b"").decode(errors="surrogateescape")

        options = ["--nnodes=1:2", "--node-rank=1", "--nproc-per-node=4", "--master-port=29500", "--rdzv-endpoint=a:1"]
        given = [typed(option) for option in rng.sample(options, 4)]
        variables = {SECRET_VARIABLE: typed("a secret of some length"), "PET_NNODES": typed("2")}
        torchrun = Torchrun.find(["torchrun", *given, "train.py"], variables)
        torchrun.reshaped(Shape(1, 0, (1,)), 4, {"CUDA_VISIBLE_DEVICES": typed("0,1")} if rng.random() < 0.5 else {})
        find_meeting(rng.choice([None, typed("[::1]:29417")]), None, torchrun, variables, Path())
        parse_drill(typed(rng.choice(["kill,rank=1,step=20,during=save", "slow,rank=0,step=5,by=12.5%"])))
        parse_size(typed("1.5GiB"), "the size")

    campaign.run(harness, tmp_path, 80)
