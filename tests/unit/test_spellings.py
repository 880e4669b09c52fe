"""A value reaches a command as it was written, and a function as it was given."""

import enum
import json
import math
from pathlib import Path

import numpy as np
import pytest

import hpckit
from hpckit.model.numbers import keep_apart, respell, spellings_of
from hpckit.model.params import declare, resolve_params
from hpckit.model.resources import parse_needs
from hpckit.model.secrets import conceal, conceal_rows, reveal
from hpckit.model.template import as_text, fill
from hpckit.model.values import as_argument, plain_json, plain_result, plain_sweep, value_row
from hpckit.model.variables import fill_variable
from hpckit.model.where import Where
from hpckit.model.yamlfile import parse_yaml


def yaml(text):
    return parse_yaml(text, "f")[0]


def stored(value):
    """As a job reads it from a run's records."""
    value = conceal(plain_json(value, Where()), {})
    return fill(reveal(respell(json.loads(json.dumps(value)), spellings_of(value))), {}.__getitem__)


def param(default, given):
    return resolve_params({"p": declare(yaml(default), Where())}, {"p": given}, Path("/"), Where())["p"]


@pytest.mark.parametrize(
    ("text", "value"),
    [("3.10", 3.1), ("12E3", 12000.0), ("1e-100", 1e-100), ("+5", 5), ("1.", 1.0), ("007", "007"), ("12E345", "12E345"),
     ("1e-999", "1e-999"), ("0e-999", 0.0), ("0.12345678901234567890", 0.12345678901234568)],
)  # fmt: skip
def test_a_word_of_a_file(text, value):
    arrived = stored(yaml(f"a: &x {text}\nb/c: [*x]"))["b/c"][0]
    assert as_text(arrived) == text
    assert as_argument(arrived) == value and type(as_argument(arrived)) is type(value)


@pytest.mark.parametrize(
    ("default", "given", "text", "value"),
    [("1.5", "3.10", "3.10", 3.1), ("1.5", "3", "3", 3.0), ("1", "007", "007", 7), ("1", "7.0", "7", 7),
     ("[1.50]", "3.10, 2", "3.10 2", [3.1, 2.0]), ("[1]", "010,1e3,0.50", "010 1000 0.50", [10, 1000, 0.5]),
     ("[1]", "12345678901234567891", "12345678901234567891", [12345678901234567891]),
     ("[1]", "[3.10, 1e-100]", "3.10 1e-100", [3.1, 1e-100]), ("[]", "3.10,x", "3.10 x", [3.1, "x"])],
)  # fmt: skip
def test_a_param(default, given, text, value):
    arrived = stored(param(default, given))
    assert as_text(arrived) == text and repr(as_argument(arrived)) == repr(value)


@pytest.mark.parametrize(
    ("default", "given", "message"),
    [("[1]", "[" * 100_000, "deeper than the limit"), ("[1]", "[" * 200 + "]" * 200, "deeper than the limit"),
     ("1.5", "1e-999", "a float can hold"), ("[1]", "[1e999]", "Give a list")],
    ids=["open", "deep", "tiny", "huge"],
)  # fmt: skip
def test_a_param_that_cannot_be_kept(default, given, message):
    with pytest.raises(hpckit.InputError, match=message) as caught:
        param(default, given)
    assert caught.value.place.startswith("-p p")


def test_an_account_that_looks_like_a_number():
    assert parse_needs(yaml("account: 12E3"), Where()).account == "12E3"


def test_a_credential_that_looks_like_a_number(monkeypatch):
    vault = {}
    hidden = [conceal(yaml("password: 1234.10"), vault), *conceal_rows(yaml("[{a: 1, password: 12E34}]"), vault)]
    assert sorted(vault.values()) == ["1234.10", "12E34"] and conceal_rows([], vault) == []
    for name, secret in vault.items():
        monkeypatch.setenv(name, secret)
    assert [as_text(own["password"]) for own in reveal(hidden)] == ["1234.10", "12E34"]


def test_two_spellings_of_one_number_become_text():
    assert keep_apart(yaml("[3.1, 3.10, 4, x, true]")) == (["3.1", "3.10", "4", "x", True], True)
    assert keep_apart(yaml("[3.10, 3.10, 1, 1.0, true]")) == ([3.1, 3.1, 1, 1.0, True], False)


@pytest.mark.parametrize(
    "array",
    [np.array([0.1, np.nan], "f4"), np.arange(6, dtype="u1").reshape(2, 3), np.empty((0, 3)), np.array(["a", "{{"]),
     np.array([True]), np.array([["a", None]], object)],
)  # fmt: skip
def test_an_array_arrives_as_one(array):
    arrived = as_argument(stored({"x": [array]}))["x"][0]
    np.testing.assert_array_equal(arrived, array, strict=True)


def test_a_swept_array_gives_numbers_or_rows():
    axes = stored(plain_sweep({"a": np.arange(2), "b": np.eye(2), "c": np.ma.array([5])}, Where()))
    assert repr([as_argument(item) for item in (*axes["a"], *axes["c"])]) == "[0, 1, 5]"
    assert (as_argument(axes["b"][1]) * 2).tolist() == [0, 2] and as_text(axes["b"][1]) == "0.0 1.0"


def test_keys_and_scalars_arrive_as_pythons_own():
    mode = enum.StrEnum("Mode", ["fast"]).fast
    given = {0: np.float64(1.5), np.int64(1): (Path("/a"), range(2)), "2": mode, None: np.bool_(True), mode: 1}
    assert repr(as_argument(stored(given))) == repr({0: 1.5, 1: ["/a", [0, 1]], "2": "fast", None: True, "fast": 1})


@pytest.mark.parametrize(
    ("value", "cause"),
    [(np.ma.array([1], mask=[True]), "MaskedArray"), (np.array([1], "M8[ns]"), "datetime64"), (np.array([1j]), "complex"),
     ({1: 0, "1": 0}, "both as text and not"), ({(1, 2): 0}, "got"), ({1}, "got"), (range(10**20), "limit")],
)  # fmt: skip
def test_what_would_arrive_as_something_else_is_refused(value, cause):
    with pytest.raises(hpckit.InputError, match=rf"steps\.a\.args\.x: .*{cause}"):
        hpckit.Workflow("w", {"a": hpckit.Step(call="m:f", args={"x": value})})


def test_a_result_may_have_numpys_keys():
    assert plain_result({np.int64(1): np.array([np.inf])}, Where()) == {"1": [math.inf]}


def test_a_result_has_its_columns_whatever_names_it_repeats():
    known = {"step": "a", "lr": 0.1}
    assert value_row(known, {"loss": 2}) == known | {"loss": 2}
    assert value_row(known, {"lr": 0.1, "loss": 2}) == known | {"loss": 2, "value": {"lr": 0.1, "loss": 2}}
    assert value_row(known, {"step": 9}) == known | {"value.step": 9, "value": {"step": 9}}
    assert value_row({"value": 1}, 2) == {"sweep.value": 1, "value": 2}


@pytest.mark.parametrize(
    ("name", "template", "value"),
    [("PATH", "/x:$PATH", "/x:/bin"), ("A", "${HOME}_{{ v }}", "/h_$HOME"), ("LIBS", "/x:$LIBS", "/x"),
     ("LIBS", "${LIBS}:/x", "/x"), ("FLAGS", "$FLAGS -g", " -g"), ("A", "$ORIGIN/lib pa$$word 5$", "$ORIGIN/lib pa$$word 5$"),
     ("A", "$$HOME", "$HOME")],
)  # fmt: skip
def test_variables(name, template, value):
    assert fill_variable(name, template, {"v": "$HOME"}.__getitem__, {"PATH": "/bin", "HOME": "/h"}) == value
