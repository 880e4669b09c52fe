"""A secret reaches its task, and no file or name that hpckit writes."""

import hashlib

import pytest

from hpckit.runtime.secrets import Redactor
from tests.harness import only, states

SECRET = "hunter2 'é' $x"
FLOW = """
    params:
      db: {type: secret, SOURCE}
    steps:
      a:
        run: |
          printf %s {{ db }} | md5sum >> seen; echo "with $PASS"; env; echo {{ db }} >&2
          test $(wc -l < seen) = 3
        env: {PASS: "{{ db }}"}
        retries: 1
      b: {call: "lib:leak", args: {secret: "{{ db }}"}, after: a}
      c: {call: "lib:size", args: {text: "{{ steps.b.value }}"}}
    """
LIB = """
    def leak(secret, ctx):
        ctx.progress(1, 1, secret)
        return f"<{secret}>"

    def size(text):
        return len(text)
    """
WITH_VARIABLE = """export DB_PASSWORD="$(cat key)"; """


def start(project, source):
    project.write("key", SECRET + "\n")
    project.write("lib.py", LIB)
    project.write("flow.yaml", FLOW.replace("SOURCE", source))


def assert_no_leak(project, *secrets):
    pattern = "|".join(secrets)
    project.sh(f"grep -rE '{pattern}' .hpckit", check=1)
    project.sh(f"{{ find .hpckit; hpckit status --json; hpckit plan flow.yaml --scripts; }} | grep -E '{pattern}'", 1)


@pytest.mark.parametrize(("source", "before"), [("file: key", ""), ("env: DB_PASSWORD", WITH_VARIABLE)])
def test_a_declared_secret_is_read_for_each_attempt_and_written_nowhere(project, source, before):
    start(project, source)
    if project.flags:
        project.sh(before + project.line_for("submit", "flow.yaml"), check=1)
    else:
        project.sh(before + "hpckit submit flow.yaml")
        project.unattended()
    assert only(project.json("status"), "a")["attempts"] == 2
    project.sh(before + "hpckit retry --wait")
    assert [line.split()[0] for line in project.lines("seen")] == [hashlib.md5(SECRET.encode()).hexdigest()] * 3
    assert only(project.json("status"), "c")["value"] == len(SECRET) + 2
    assert "with HPCKIT_SECRET_" in project.hpckit("logs", "a").stdout
    assert_no_leak(project, "hunter2")


def test_without_its_secret_nothing_is_submitted_and_no_retry_is_spent(local):
    start(local, "env: DB_PASSWORD")
    assert "DB_PASSWORD holds nothing" in local.json("plan", "flow.yaml")["notes"][0]
    assert "Export DB_PASSWORD" in local.hpckit("submit", "flow.yaml", check=2).stderr and not local.exists(".hpckit")
    local.sh(WITH_VARIABLE + local.line_for("submit", "flow.yaml"), check=1)
    assert "Export DB_PASSWORD" in local.hpckit("retry", check=2).stderr
    assert states(local.json("status"), "a") == ["failed"] and len(local.lines("seen")) == 2


def test_a_wait_that_lacks_the_credential_says_so_and_burns_no_retry(mini):
    mini.profile(submit_from_nodes=False)
    mini.write("flow.yaml", "params: {password: x}\nsteps: {a: {run: 'echo {{ password }} >> ran; false', retries: 5}}")
    mini.hpckit("submit", "flow.yaml", "-p", "password=hunter2")
    assert "never stored" in mini.hpckit("wait", check=2).stderr
    assert mini.lines("ran") == ["hunter2"] and only(mini.json("status"), "a")["attempts"] == 1


def test_credentials_are_known_by_their_names_in_any_spelling(local):
    local.write(
        "lib.py", "def main(**given):\n    print(given, file=open('seen', 'a'))\n    print(given)\n    return given"
    )
    local.write("rows.csv", "n,api_key\n1,fromtable\n")
    local.finish(
        """
        params: {accessToken: x, password: 0}
        steps:
          a:
            call: lib:main
            sweep: {api_key: [swept111]}
            args: {t: "{{ accessToken }}", p: "{{ password }}", k: "{{ api_key }}"}
            env: {PGPASSWORD: postgres9}
          b: {sweep: rows.csv, run: "echo {{ api_key }} | tee -a seen", after: a}
        """,
        *("-p", "accessToken=camel123", "-p", "password=98765432"),
    )
    assert local.lines("seen") == ["{'t': 'camel123', 'p': 98765432, 'k': 'swept111'}", "fromtable"]
    assert_no_leak(local, "camel123", "98765432", "swept111", "postgres9", "fromtable")


@pytest.mark.parametrize("sweep", ["{api_key: [KEYS]}", "keys.csv"])
def test_swept_credentials_have_outputs_and_are_told_apart(local, sweep):
    flow = f"steps: {{a: {{sweep: {sweep}, run: 'md5sum <<< {{{{ api_key }}}} > {{{{ outputs.x }}}}', outputs: {{x: x}}}}}}"
    for keys in (["acctAAAA", "acctBBBB"], ["acctBBBB"]):
        local.write("keys.csv", "\n".join(["api_key", *keys]))
        tasks = local.finish(flow.replace("KEYS", ", ".join(keys)))["steps"]["a"]["tasks"]
        assert local.read(tasks[-1]["outputs"]["x"]).split()[0] == hashlib.md5(b"acctBBBB\n").hexdigest()
    assert_no_leak(local, "acct")


def test_files_that_hold_secrets_stay_out_of_the_copy_of_the_code(local):
    local.sh("echo hunter2 > key; echo 'echo $A $PGPASSWORD' > say.sh; echo mine > notes; chmod 600 notes")
    step = "run: bash say.sh, code: ., env: {A: '{{ db }}', PGPASSWORD: inline99}"
    local.finish(f"params: {{db: {{type: secret, file: key}}}}\nsteps: {{z: {{run: 'true'}}, a: {{after: z, {step}}}}}")
    local.sh("grep -RE 'hunter2|inline99' .hpckit", check=1)
    assert local.sh("stat -c %a .hpckit/*/code/*/notes").stdout == "600\n"
    local.write("key", "rotated")
    assert local.json("plan", "flow.yaml")["steps"]["a"]["reasons"] == {}


@pytest.mark.parametrize(
    ("declared", "words", "message"),
    [
        ("{type: secret}", (), "either env: NAME or file: PATH"),
        ("{type: secret, env: A, file: b}", (), "either env: NAME or file: PATH"),
        ("{type: secret, env: $hunter2}", (), "not a variable's name"),
        ("{type: secret, env: A, default: hunter2}", (), "has no default"),
        ("{type: secret, env: A}", ("-p", "db=hunter2"), "Put it in the variable A"),
        ("{type: secret, file: gone}", (), "cannot be read: No such file"),
    ],
)
def test_a_mistake_with_a_secret_is_refused_without_repeating_it(local, declared, words, message):
    local.write("flow.yaml", f"params: {{db: {declared}}}\nsteps: {{a: {{run: 'echo {{{{ db }}}}'}}}}")
    error = local.hpckit("submit", "flow.yaml", *words, check=2).stderr
    assert message in error and "hunter2" not in error


@pytest.mark.parametrize("size", [1, 2, 5, 100])
def test_a_secret_is_removed_from_a_stream_wherever_that_is_cut(size):
    text = b"hunhunter2 and hunter2hunter2 hunt"
    blocks = (text[at : at + size] for at in range(0, len(text), size))
    redactor = Redactor({"hunter2": "X"})
    assert b"".join(map(redactor.feed, blocks)) + redactor.rest() == b"hunX and XX hunt"
