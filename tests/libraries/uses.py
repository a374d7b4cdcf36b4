"""Each library saving to a folder, or loading what it saved. Run as `uses.py save|load FOLDER`, in their own venv."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import traceback
from pathlib import Path

import datasets
import filelock
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
import webdataset
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

WEIGHTS = torch.arange(3_000_000, dtype=torch.float32)
"""Large enough to go in parts."""


def use_safetensors(folder, saving):
    for scale in (2, 1) if saving else ():
        safetensors.torch.save_file({"w": WEIGHTS * scale}, folder / "model.safetensors")
    assert safetensors.torch.load_file(folder / "model.safetensors")["w"].equal(WEIGHTS)


def use_transformers(folder, saving):
    torch.manual_seed(0)
    config = transformers.BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=1, intermediate_size=32)
    model = transformers.BertModel(config)
    if saving:
        model.save_pretrained(folder)
    loaded = transformers.BertModel.from_pretrained(folder).state_dict()
    assert all(loaded[name].equal(tensor) for name, tensor in model.state_dict().items())


def use_torch_save(folder, saving):
    if saving:
        torch.save(-WEIGHTS, folder / "last.pt")
        older = torch.load(folder / "last.pt", mmap=True)
        torch.save(WEIGHTS, folder / "tmp.pt")
        os.replace(folder / "tmp.pt", folder / "last.pt")
        assert older.equal(-WEIGHTS)
    assert torch.load(folder / "last.pt", mmap=True).add_(1).equal(WEIGHTS + 1)


def use_distributed_checkpoint(folder, saving):
    for _ in range(2 * saving):
        dcp.save({"w": WEIGHTS}, checkpoint_id=folder, no_dist=True)
    dcp.load(state := {"w": torch.zeros_like(WEIGHTS)}, checkpoint_id=folder, no_dist=True)
    assert state["w"].equal(WEIGHTS)


def use_datasets(folder, saving):
    if saving:
        (folder / "rows.csv").write_text("x\n" + "\n".join(map(str, range(100))))
        rows = datasets.Dataset.from_csv(str(folder / "rows.csv"), cache_dir=str(folder / "cache"))
        rows.map(lambda row: {"y": 2 * row["x"]}).save_to_disk(folder / "saved")
    assert list(datasets.load_from_disk(folder / "saved")["y"]) == list(range(0, 200, 2))


def use_h5py(folder, saving):
    if saving:
        with h5py.File(folder / "a.h5", "w") as file:
            file["w"] = WEIGHTS.numpy()
        with h5py.File(folder / "a.h5", "r+") as file:
            file["w"][2_000_000] = -1
    with h5py.File(folder / "a.h5") as file:
        assert list(file["w"][1_999_999:2_000_002]) == [1_999_999, -1, 2_000_001]


def use_memmap(folder, saving):
    if saving:
        array = np.lib.format.open_memmap(folder / "a.npy", "w+", np.float32, tuple(WEIGHTS.shape))
        array[:] = WEIGHTS.numpy()
        array.flush()
    assert np.array_equal(np.load(folder / "a.npy", mmap_mode="r"), WEIGHTS.numpy())


def use_tensorboard(folder, saving):
    if saving:
        with SummaryWriter(str(folder)) as writer:
            for step in range(10):
                writer.add_scalar("loss", step, step)
                writer.flush()
    assert [event.value for event in EventAccumulator(str(folder)).Reload().Scalars("loss")] == list(range(10))


def use_filelock_and_tempfile(folder, saving):
    if saving:
        with filelock.FileLock(folder / "lock"), tempfile.TemporaryFile(dir=folder) as nameless:
            assert subprocess.run(["flock", "--nonblock", folder / "lock", "true"]).returncode == 1
            nameless.write(b"scratch")
            nameless.seek(0)
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as named:
                named.write(nameless.read())
        os.replace(named.name, folder / "kept")
    assert {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "lock"} == {"kept": b"scratch"}


def use_parquet_committed_as_spark_does(folder, saving):
    table = pa.table({"x": WEIGHTS.numpy()})
    if saving:
        (attempt := folder / "_temporary/0/_temporary/attempt/day=1").mkdir(parents=True)
        pq.write_table(table, attempt / "part-0.parquet")
        attempt.parent.rename(folder / "_temporary/0/task")
        (folder / "_temporary/0/task/day=1").rename(folder / "day=1")
        shutil.rmtree(folder / "_temporary")
        (folder / "_SUCCESS").touch()
    assert sorted(os.listdir(folder)) == ["_SUCCESS", "day=1"]
    assert pq.read_table(folder, columns=["x"]).equals(table)


def use_jpeg_and_webdataset(folder, saving):
    if saving:
        Image.new("RGB", (64, 48)).save(folder / "a.jpg")
        with webdataset.TarWriter(str(folder / "shard.tar")) as shard:
            shard.write({"__key__": "a", "jpg": (folder / "a.jpg").read_bytes()})
    (sample,) = webdataset.WebDataset(str(folder / "shard.tar"), shardshuffle=False).decode("pil")
    assert sample["jpg"].size == Image.open(folder / "a.jpg").size == (64, 48)


def use_copying_tools(folder, saving):
    with tempfile.TemporaryDirectory() as scratch:
        (tree := Path(scratch, "tree")).mkdir()
        (tree / "run").write_text("true")
        (tree / "run").chmod(0o750)
        os.utime(tree / "run", (0, 1_000_000))
        (tree / "link").symlink_to("run")
        if saving:
            subprocess.run(["cp", "-a", tree, folder / "cp"], check=True)
            subprocess.run(["rsync", "-a", f"{tree}/", folder / "rsync"], check=True)
            with tarfile.open(tree.with_suffix(".tar"), "w") as archive:
                archive.add(tree, "tar")
            subprocess.run(["tar", "-xf", archive.name, "-C", folder], check=True)
            shutil.copytree(tree, folder / "copytree", symlinks=True)
    for tool in ("cp", "rsync", "tar", "copytree"):
        described = subprocess.check_output(["stat", "-Lc", "%a %Y %s %w", folder / tool / "link"], text=True)
        assert (described.split()[:3], os.readlink(folder / tool / "link")) == (["750", "1000000", "4"], "run"), tool


if __name__ == "__main__":
    failed = False
    for use in [value for name, value in list(globals().items()) if name.startswith("use_")]:
        try:
            (own := Path(sys.argv[2], use.__name__)).mkdir(exist_ok=True)
            use(own, sys.argv[1] == "save")
        except Exception:
            traceback.print_exc()
            failed = True
    sys.exit(failed)
