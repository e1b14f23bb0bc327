"""Runs the exported tower once for each line of input. It needs only NumPy and the runtime, at their defaults."""

import importlib
import sys
from pathlib import Path

import numpy as np


def main(name: str, folder: Path, threads: int) -> None:
    runtime = importlib.import_module(name)
    if name == "openvino":
        run = runtime.Core().compile_model(folder / "tower.onnx", "CPU", {"INFERENCE_NUM_THREADS": threads})
    else:
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads
        # Or its idle threads would take the cores from our turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = runtime.InferenceSession(folder / "tower.onnx", options)

        def run(tile: np.ndarray) -> list[np.ndarray]:
            return session.run(None, {session.get_inputs()[0].name: tile})

    tiles = np.load(folder / "tiles.npy")
    for _ in sys.stdin:
        np.save(folder / "tokens.npy", np.concatenate([run(tile[None])[0] for tile in tiles]))
        print(name, runtime.__version__.partition("-")[0], flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
