"""Times, sizes, params and host lists."""

import csv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpckit import InputError
from hpckit.model.params import declare, resolve_params
from hpckit.model.secrets import conceal, reveal
from hpckit.model.table import read_table
from hpckit.model.units import GIB, MIB, parse_size, parse_time, slurm_size, slurm_time
from hpckit.model.values import as_argument
from hpckit.model.where import Where
from hpckit.placement import hostlist
from hpckit.records.queue import Job, SharedAnswer


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("12:00:00", 43200), ("1-00:00", 86400), ("1-12", 129600), ("2-01:02:03", 176523), ("10:30", 630), (90, 5400),
     ("90m", 5400), ("1.5h", 5400), ("1h 30min", 5400), ("2 Days", 172800), ("45s", 45)],
)  # fmt: skip
def test_times(text, seconds):
    assert parse_time(text) == seconds


@pytest.mark.parametrize(
    ("text", "size"), [("8G", 8 * GIB), ("8GiB", 8 * GIB), ("8 gb", 8 * GIB), (500, 500 * MIB), ("1.5T", 1536 * GIB)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "soon", "-5", "1:2:3:4", "5 parsecs", True, "1e9", "9" * 400])
def test_what_is_no_time_and_no_size(text):
    for parse in (parse_time, parse_size):
        with pytest.raises(ValueError, match="such as"):
            parse(text)


@given(st.integers(1, 10**8))
def test_slurm_spellings_read_back(number):
    assert parse_time(slurm_time(number)) == number
    assert parse_size(slurm_size(number * MIB)) == number * MIB


def resolve(default, given=None):
    declared = {"p": declare(default, Where())}
    return resolve_params(declared, {} if given is None else {"p": given}, Path("/flow"), Where())["p"]


@pytest.mark.parametrize(
    ("default", "given", "value"),
    [(1, "12", 12), (1.0, "3", 3.0), ("a", "12", "12"), ("a", "[1, no]", "[1, no]"), (True, "no", False),
     ([1], "2,3", [2, 3]), (["a"], "1,007", ["1", "007"]), ([1], "[[1], 2]", [[1], 2]), ({"type": "list"}, "1,x", [1, "x"]),
     ({"type": "path", "default": "d/x"}, None, "/flow/d/x"), ({"type": "path", "default": None}, None, None),
     ({"type": "path"}, "s3://b/../k", "s3://b/../k")],
)  # fmt: skip
def test_a_param_takes_its_type(default, given, value):
    result = as_argument(resolve(default, given))
    assert result == value and type(result) is type(value)


def test_a_given_path_is_relative_to_the_user():
    assert resolve({"type": "path", "default": "x"}, "y z") == str(Path.cwd() / "y z")


@pytest.mark.parametrize(
    ("default", "given"), [(1, "1.5"), (1.0, "nan"), (True, "maybe"), ([1], "1,x"), ({"type": "int"}, None)]
)
def test_a_wrong_param_is_refused(default, given):
    with pytest.raises(InputError):
        resolve(default, given)


def test_secrets_are_hidden_and_come_back(monkeypatch):
    value = {
        "a": ["https://u:p@h/x?sig=1&v=2", "s3://b/k", "https://h/x?page=2"],
        "db_password": "pw",
        "tokens": "many",
    }
    vault = {}
    hidden = conceal(value, vault)
    assert sorted(vault.values()) == ["pw", "sig=1&v=2", "u:p"]
    assert hidden["a"][1:] == value["a"][1:] and hidden["tokens"] == "many"
    assert conceal("https://u:new@h/x?sig=other&v=2", {}) == hidden["a"][0] != conceal("https://u:p@h/x?sig=1&v=3", {})
    with pytest.raises(InputError, match="credential"):
        reveal(hidden)
    for name, secret in vault.items():
        monkeypatch.setenv(name, secret)
    assert reveal(hidden) == value


@pytest.mark.parametrize(
    "url",
    ["https://h/{{ name }}.nc?sig=hunter2", "https://h/x?v={{ n }}&sig=hunter2", "ftp://{{ me }}:hunter2@h/x",
     "https://h/x?key=hunter2hunter2hunter2", "https://me:hun@ter2:hunter2@h/{{ n }}"],
)  # fmt: skip
def test_a_credential_beside_a_placeholder_is_hidden_and_the_placeholder_is_not(url, monkeypatch):
    vault = {}
    hidden = conceal(url, vault)
    assert "hunter2" not in hidden and hidden.count("{{") == url.count("{{") and conceal(hidden, {}) == hidden
    for name, secret in vault.items():
        monkeypatch.setenv(name, secret)
    assert reveal(hidden) == url


def test_what_only_sounds_like_a_secret_still_counts():
    value = {"eos_token": "</s>", "url": "https://h/x?key=era5&sortkey=time"}
    assert conceal(value, {}) == value


def test_polling_backs_off_while_the_queue_stays_the_same():
    def answer(time, state):
        return SharedAnswer(time, {"token": (Job("1", 0, "name", state),)})

    calm = answer(1000, "running").followed_by(answer(1900, "running"))
    assert calm.serves(1989, 30) and not calm.serves(1991, 30)
    assert not calm.followed_by(answer(90000, "running")).serves(90301, 30)
    assert not calm.followed_by(answer(2000, "failed")).serves(2031, 30)


@given(st.lists(st.from_regex(r"(n|gpu-|r1b|10\.0\.0\.)[0-9]{0,3}(-ib)?", fullmatch=True)))
def test_host_lists_read_back(names):
    assert hostlist.expand(hostlist.compress(names)) == names


def test_host_lists_keep_padding_and_suffixes():
    assert hostlist.expand("n[08-10]-ib,m[9-10]") == ["n08-ib", "n09-ib", "n10-ib", "m9", "m10"]


@pytest.mark.parametrize("text", ["n[1-", "n]", "n[3-1]", "n[a]", "n[1-99999999999]", "n[1-9999][1-9999]"])
def test_a_bad_or_huge_host_list_is_refused(text):
    with pytest.raises(ValueError, match=r"match|range|limit"):
        hostlist.expand(text)


def test_the_cases_of_slurms_own_tests(shared):
    with (shared / "samples/hostlist/slurm-own-cases.tsv").open() as file:
        cases = list(csv.DictReader(file, delimiter="\t"))
    for case in cases:
        if case["operation"] == "expand":
            order = list if case["order_asserted"] == "yes" else sorted
            assert order(hostlist.expand(case["input"])) == order(case["expected"].split(","))
        else:
            compress = hostlist.compress if case["operation"] == "compress" else hostlist.describe
            assert compress(case["input"].split(",")) == case["expected"]
    assert cases


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a,b\n8,1.10\nauto,main\n", [{"a": 8, "b": "1.10"}, {"a": "auto", "b": "main"}]),
     ("```csv\na,b\n１２,０．５\n```\n", [{"a": 12, "b": 0.5}]),
     ("a,b\n1,2\n3,#REF!\n", "t.csv:3: the spreadsheet's error"),
     ("a,b\nkm,s\n1,2\n3,4\n", "t.csv:2: this row has words")],
)  # fmt: skip
def test_a_stray_cell_changes_no_other(tmp_path, text, expected):
    (tmp_path / "t.csv").write_text(text)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_table(tmp_path / "t.csv")
    else:
        assert read_table(tmp_path / "t.csv").rows == expected
