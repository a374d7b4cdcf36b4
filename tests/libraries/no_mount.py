"""pandas, Hugging Face datasets and a forking DataLoader on stoker://. It runs among the libraries' own packages."""

import datasets
import fsspec
import pandas as pd
from torch.utils.data import DataLoader

frame = pd.DataFrame({"n": range(1000), "text": [f"row {n}" for n in range(1000)]})
frame.to_csv("stoker://data/table.csv.gz", index=False)
for part in range(4):
    frame.to_parquet(f"stoker://data/table/{part}.parquet")
assert pd.read_csv("stoker://data/table.csv.gz").equals(frame)
assert pd.read_parquet("stoker://data/table").equals(pd.concat([frame] * 4, ignore_index=True))

files = {"path": "parquet", "data_files": "stoker://data/table/*.parquet", "split": "train"}
loaded = datasets.load_dataset(**files)
loaded.save_to_disk("stoker://data/saved")
assert list(datasets.load_from_disk("stoker://data/saved")["n"]) == [*range(1000)] * 4
streamed = DataLoader(
    datasets.load_dataset(**files, streaming=True), 500, num_workers=2, multiprocessing_context="fork"
)
assert sum(int(batch["n"].sum()) for batch in streamed) == 4 * sum(range(1000))

fs = fsspec.filesystem("stoker")
paths = fs.find("data/table") * 5
loader = DataLoader(paths, 2, num_workers=2, collate_fn=fs.cat, multiprocessing_context="fork")
assert [content for batch in loader for content in batch.values()] == [fs.cat(path) for path in paths]
