"""A value stays text, wherever its placeholder stands."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpckit import InputError
from hpckit.model.numbers import spelled
from hpckit.model.shell import fill_command, script_arguments

PIECES = [
    "'",
    '"',
    "\\",
    "$(echo x)",
    "`echo x`",
    "$HOME",
    " ",
    "\n",
    "*",
    ";",
    "#",
    "{{ v }}",
    "é",
    "-n",
    "}",
    ")",
    "a",
]


def bash(command, readable=False, **values):
    script = fill_command(command, values.__getitem__, readable=readable)
    return subprocess.run(["bash", "-euo", "pipefail", "-c", script], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    "command",
    [
        "printf %s '<'{{ v }}'>'",
        'printf %s "<{{ v }}>"',
        "printf %s '<{{ v }}>'",
        "printf %s $'<{{ v }}>'",
        "printf %s \"$(printf %s '<{{ v }}>')\"",
        'printf %s "`printf %s \\<{{ v }}\\>`"',
        'printf %s "<${UNSET:-{{ v }}}>"',
        "# it's a comment on {{ v }}\nprintf %s \\<{{ v }}\\>",
        "head -c -1 <<END\n<{{ v }}>\nEND",
        "head -c -1 <<'END'\n<{{ v }}>\nEND",
        'cat >/dev/null <<END\nit\'s\nEND\nprintf %s "<{{ v }}>"',
        "head -c -1 <<< \\<{{ v }}\\>",
        "case x in x) printf %s '<{{ v }}>';; esac",
        ": $((1 << 2)); printf %s '<{{ v }}>'",
    ],
)
@settings(max_examples=15)
@given(value=st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_a_value_arrives_unchanged(command, value):
    assert bash(command, v=value) == bash(command, readable=True, v=value) == f"<{value}>"


def test_a_readable_command_has_its_values_in_place_where_that_means_the_same():
    values = {"n": 3, "v": "a b", "all": ["x", "y z"]}
    filled = fill_command('go --n={{ n }} "{{ v }}" {{ all }}', values.__getitem__, readable=True)
    assert filled == "go --n=3 \"a b\" x 'y z'"
    assert bash("x=1; echo $x{{ n }} {a,{{ v }}} {{ n }}>&1", readable=True, n=3, v="b,c") == "13 a b,c 3\n"


def test_a_list_gives_one_word_an_item():
    values = {"v": ["a b", "", 3], "none": []}
    assert bash("printf '[%s]' {{ v }} {{ none }} \"{{ v }}\" '{{ v }}'", **values) == "[a b][][3]" * 3
    assert bash("printf '[%s]' \"all: {{ v }}\"", **values) == "[all: a b  3]"


def test_numbers_work_in_arithmetic_and_ranges_and_not_as_redirections():
    assert bash("echo $(( {{ n }} * 2 )) {1..{{ n }}} {{ n }}>&1", n=3) == "6 1 2 3 3\n"


def test_a_padded_number_is_a_label_in_words_and_decimal_in_arithmetic():
    command = "echo {{ n }} $(( {{ n }} + 1 )) {009..{{ n }}}; [[ {{ n }} -gt 9 ]] && echo more"
    assert bash(command, n=spelled(10, "010")) == "010 11 009 010\nmore\n"


def test_json_is_one_word():
    value = [1, spelled(0.001, "1e-3"), spelled(0.5, ".5"), "it's é", {"a": None}]
    word = """[1,1e-3,0.5,"it's é",{"a":null}]"""
    assert bash("printf '<%s>' sizes={{ v | json }} '{{ v|json }}'", v=value) == f"<sizes={word}><{word}>"


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("true\nsh -c 'exit 3' {{ v }}\ntrue", "3 from line 2: sh -c 'exit 3' {{ v }}"),
        ("cat <<'END'\n{{ v }}\nEND\nfalse | cat\ntrue", "1 from line 4: false | cat"),
        ("f() {\n  false\n}\nf\ntrue", "1 from line 4: f"),
        ("true\nx=$(false)\ntrue", "1 from line 2: x=$(false)"),
        ("true\nfalse && true\n", "1 from line 2: false && true"),
        ("false || true\nset +e\nfalse\nset -e\necho $(false)", None),
        ("trap 'true' ERR\nfalse", None),
        ("false\n", None),
    ],
)
def test_a_command_of_several_lines_names_the_one_that_failed(tmp_path, command, said):
    (tmp_path / "script").write_text(fill_command(command, {"v": "a\nb\nc"}.__getitem__, name_failed_line=True))
    words = ["bash", *script_arguments("./script")]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stderr == (f"hpckit: exit code {said}\n" if said else "")
    assert said is None or done.returncode == int(said[0])


def test_two_braces_can_be_written():
    assert bash("echo '{{ '{{' }}.State}}'") == "{{.State}}\n"


@pytest.mark.parametrize(
    ("command", "value"),
    [
        ("echo $(( {{ v }} ))", "a[$(touch x)]"),
        ("(( {{ v }} ))", "a[$(touch x)]"),
        ("echo $(( (1 + {{ v }}) * 2 ))", "a[$(touch x)]"),
        ("[[ {{ v }} -gt 1 ]]", "a[$(touch x)]"),
        ('[[ 1 -eq "{{ v }}" ]]', "a[$(touch x)]"),
        ("echo ${list[{{ v }}]}", "a[$(touch x)]"),
        ("echo ${text:1:{{ v }}}", "a[$(touch x)]"),
        ("list[{{ v }}]=1", "a[$(touch x)]"),
        ("let n={{ v }}", "a[$(touch x)]"),
        ("cat <<'END'\n{{ v }}\nEND", "x\nEND\ntouch x"),
    ],
)
def test_where_a_value_cannot_stay_text_it_is_refused(command, value):
    with pytest.raises(InputError):
        fill_command(command, {"v": value}.__getitem__)
