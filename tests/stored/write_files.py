"""Write the stored files of the installed release. Those of a published one must never change.

    python tests/stored/write_files.py

It takes the models and calls from `originals_X_Y_Z.py`. Use the oldest supported torch, since a
newer one may write files that it cannot read.
"""

import importlib
import os
from pathlib import Path

import torch
from originals import collect_passes, make_pattern

import fastconv
from fastconv import planning, testing
from fastconv.planning.device import H100
from fastconv.problem import PASSES
from fastconv.runtime import choices, store


def write_models(release, directory):
    converted = fastconv.convert(release.make_network(), algorithm="direct")
    torch.save(converted, directory / "converted.pt")
    torch.save(release.make_network(fastconv, algorithm="direct"), directory / "layers.pt")
    fused, x = fastconv.fuse(release.make_network()), make_pattern((2, *release.INPUT_SHAPE))
    torch.save(fused, directory / "fused.pt")
    for name, model in {"converted": converted, "fused": fused}.items():
        with testing.interpreted():
            program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds the writer's paths.
        torch.export.save(program, directory / f"{name}.pt2")


def write_choices(release, directory):
    """Each pass gets a candidate other than its default, if there is one."""
    chosen = {}
    for group in ("plain", "fused"):
        lines = []
        for problem, pass_ in collect_passes(getattr(release, f"run_{group}_calls")):
            default, *configs = planning.list_candidates(problem, pass_, H100)
            configs += planning.list_occupancy_variants(problem, pass_, H100)
            names = [config.name for config in configs or [default]]
            names += [choices.PYTORCH] if pass_ in PASSES else []
            chosen[problem, pass_] = names[-len(lines) % len(names)]
            lines.append(f"{pass_} {chosen[problem, pass_]}\n")
        (directory / f"{group}_choices.txt").write_text("".join(lines))
    os.environ["FASTCONV_CACHE_DIR"] = str(directory)
    store.save_choices(chosen, H100).with_suffix(".lock").unlink(missing_ok=True)


if __name__ == "__main__":
    release = importlib.import_module(f"originals_{fastconv.__version__.replace('.', '_')}")
    (directory := Path(__file__).with_name(release.VERSION)).mkdir()
    write_models(release, directory)
    write_choices(release, directory)
