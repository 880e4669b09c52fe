import os
from pathlib import Path


def scale(path, factor, out, ctx):
    with open("ran", "a") as ran:
        print(f"scale{factor}", file=ran)
    Path(out).mkdir(exist_ok=True)
    saved = ctx.checkpoint_dir / "saved"
    if saved.exists():
        assert (Path(out) / "first").exists() and out.endswith(saved.read_text()), "it must go on in the same folder"
        Path("ran").write_text(Path("ran").read_text() + "resumed\n")
    else:
        (Path(out) / "first").write_text("half\n")
        saved.write_text(out.partition(".hpckit")[2])
        if factor == 2 and os.path.exists("crash"):
            raise ValueError("a crash")
    (Path(out) / "second").write_text("half\n")
    return factor * int(Path(path).read_text())
