"""Takes a step of the roofline's packed job, and prints what would stall or swamp a GPU.

python fake_step.py FOLDER OVERRIDES...
"""

import json
import sys
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))

import roofline

LONG = 300  # A dimension above this is one of the model's sizes, or follows from the rows' lengths.

folder, pricing = Path(sys.argv[1]), roofline.Pricing(roofline.LLAMA_8B["vocab_size"])
roofline.write_inputs(folder)
overrides = [*roofline.overrides_of("packed", folder), "data.seq_len=3001", *sys.argv[2:]]
# A teacher has no weights either.
with (
    mock.patch("isotrain.model.weights.InitialWeights.check", return_value=[]),
    mock.patch("isotrain.model.weights.InitialWeights.check_complete"),
    mock.patch("isotrain.model.weights.InitialWeights.untied_in_files", return_value=[]),
    mock.patch("isotrain.preflight.prepare.model_digest", return_value=""),
):
    estimate, _, run = roofline.isotrain_step(pricing, overrides, folder / "run")
sizes = {size for parameter in run.model.parameters() for size in parameter.shape}
squares = [s for s in estimate.shapes if sum(n > LONG and n not in sizes for n in s) > 1]
found = {
    "plugins": run.plugins.names,
    "parameters": sum(parameter.numel() for parameter in run.model.parameters()),
    "calls": estimate.calls,
    "waits": [name for phase, name in estimate.waits if phase == "passes"],
    "squares": squares,
    "parts": estimate.parts,
}
print(json.dumps(found))
