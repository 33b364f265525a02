import json
import sys

import pytest
from command_line import samebits, write

from samebits.model.findings import Finding, Location, Report, Verdict
from samebits.report.ci import render_annotations, render_junit
from samebits.report.html import render_html
from samebits.report.secrets import mask_text, with_command

SECRET = "Zx81kQ0pLm44vBn27Ty5Wr9A"


@pytest.mark.parametrize(
    "text",
    [
        "--hf-token {}",
        "--wandb_api_key={}",
        "HF_TOKEN={} python train.py",
        "export AWS_SECRET_ACCESS_KEY='{}'",
        "db.password: {}",
        '{{"api_key": "{}", "lr": 0.1}}',
        "Namespace(lr=0.1, hub_token='{}')",
        "['train.py', '--token', '{}']",
        'os.environ["WANDB_API_KEY"] = "{}"',
        "postgres://trainer:{}@db:5432/runs",
        "https://{}@example.com/repo.git",
        "https://example.com/a.tar?X-Amz-Signature={}&part=1",
        "Authorization: Bearer {}",
        "curl -u me:{} https://example.com",
        "wandb login {}",
        "invalid credentials hf_{}",
        "using ghp_{}.",
    ],
)
def test_a_secret_is_masked(text):
    masked = mask_text(text.format(SECRET))
    assert SECRET not in masked and "***" in masked


@pytest.mark.parametrize(
    "text",
    [
        "--max-tokens 4096 --tokenizer gpt2",
        "pad_token='<|endoftext|>'",
        "loss per token: 3.1415926",
        "KeyError: unexpected key: encoder.layers.0.weight",
        "token = sample(logits)",
        "HF_TOKEN=$HF_TOKEN",
        "sorted(files, key=len)",
        "tcp://node-1:29500",
        "password=None",
        "commit 5f516fafffc7ba11f4056dc2b6cb3e7c845e4d19",
    ],
)
def test_the_words_of_the_trade_are_not(text):
    assert mask_text(text) == text


def renderings(report):
    return render_html(report), render_junit(report), "\n".join(render_annotations(report))


def test_a_secret_that_is_named_once_is_masked_in_every_place(monkeypatch):
    monkeypatch.setenv("LAB_PASSWORD", "correct-horse-9")
    line = Location("train.py", 3, source=((3, f"login(token='{SECRET}')"),))
    finding = Finding("crash", f"{SECRET} was refused", locations=(line,), output=("tried correct-horse-9",))
    for text in renderings(Report(guarantee=None, verdict=Verdict.FAULTY, summary="", findings=(finding,))):
        assert SECRET not in text and "correct-horse" not in text and "was refused" in text


def test_the_command_is_kept_without_its_secrets():
    report = Report(guarantee=None, verdict=Verdict.FAULTY, summary=f"It printed {SECRET}.")
    kept = with_command(report, ["samebits", "check", "--", "train", "--token", SECRET, "--password=a b", "my data"])
    assert kept.command == "samebits check -- train --token *** --password=*** 'my data'"
    assert kept.summary == "It printed ***."


def test_a_token_that_a_failing_job_prints_reaches_no_file_that_is_passed_on(tmp_path):
    write(tmp_path / "train.py", "import sys; sys.exit(f'cannot log in with {sys.argv[2]}')")
    options = "--json", "--github", "--html", "page.html", "--junit", "junit.xml"
    result = samebits(tmp_path, "check", *options, "--", sys.executable, "train.py", "--hf_token", SECRET)
    assert json.loads(result.stdout)["findings"][0]["output"] == ["cannot log in with ***"]
    annotations = [line for line in result.stderr.splitlines() if line.startswith("::warning ")]
    texts = [result.stdout, *annotations, (tmp_path / "page.html").read_text(), (tmp_path / "junit.xml").read_text()]
    assert len(texts) == 4 and not any(SECRET in text for text in texts)
