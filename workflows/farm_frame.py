"""The command that farm.yaml runs for each frame: Mitsuba 3 draws a glass ball on its way round a Cornell box.

It knows nothing of hpckit but two variables. CUDA_VISIBLE_DEVICES shows it one GPU, its own.
"""

import argparse
import math
import os
import sys

try:
    import mitsuba as mi
except ImportError:
    sys.exit(f"this example needs the renderer Mitsuba 3: {sys.executable} -m pip install mitsuba")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in (("frame", int), ("frames", int), ("out", str), ("--size", int), ("--samples", int)):
        parser.add_argument(name, type=kind)
    parser.add_argument("--variant", default="auto")
    given = parser.parse_args()

    real_gpu = "HPCKIT_GPU" in os.environ and "HPCKIT_SIMULATED_GPUS" not in os.environ
    mi.set_variant(given.variant if given.variant != "auto" else "cuda_ad_rgb" if real_gpu else "scalar_rgb")
    print(f"frame {given.frame}: {mi.variant()}, GPU {os.environ.get('CUDA_VISIBLE_DEVICES') or 'none'}")

    scene, turn = mi.cornell_box(), 2 * math.pi * given.frame / given.frames
    scene["sensor"]["film"].update(width=given.size, height=given.size)
    centre = [0.55 * math.cos(turn), 0.1 + 0.4 * math.sin(turn), 0.6]
    scene["ball"] = {"type": "sphere", "center": centre, "radius": 0.25, "bsdf": {"type": "dielectric"}}
    image = mi.render(mi.load_dict(scene), spp=given.samples, seed=given.frame)
    mi.util.write_bitmap(given.out, image, write_async=False)


if __name__ == "__main__":
    main()
