"""How fast `oomless plan` reads manifests, and whether it counts tokens as transformers does.

python plan.py [--rows N] [--manifest FILE] [read] [tokens]

`read` needs pandas, pyarrow and lhotse. `tokens` needs transformers, and downloads tokenizers.
The texts and durations are drawn from --manifest, a NeMo manifest, or else made up.
"""

import argparse
import gzip
import importlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

OOMLESS = Path(sys.executable).with_name("oomless")
TOKENIZERS = ["openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"]
AWKWARD = [
    "",
    " ",
    "Ünïcödé  naïve",
    "中文 😀\n\tx",
    "</s> [SEP] <|endoftext|>",
    "ﬁ ½ 1984",
    "a" * 300,
]
BLOCK = 50_000
# The slow peers read fewer rows, and every rate is rows a second.
SLOW_SHARE = 50
# The report names this many examples that do not fit, with their lengths.
NAMED = 1000
COMMAND = [str(OOMLESS), "plan", "--profile", "profile.json", "--length", "audio=duration*100"]

Row = dict[str, Any]


def draw_rows(manifest: Path | None) -> list[Row]:
    draw = random.Random(0)
    if manifest:
        pool = [json.loads(line) for line in manifest.read_text().splitlines()]
    else:
        words = Path(random.__file__).read_text().lower().split()
        words = [word for word in words if word.isalpha()]
        durations = [round(min(draw.lognormvariate(1.8, 0.6), 35), 3) for _ in range(5000)]
        pool = [
            {"duration": seconds, "text": " ".join(draw.choices(words, k=int(seconds * 3) + 1))}
            for seconds in durations
        ]
    return [
        {
            "audio_filepath": f"speech/train/{number:08}.flac",
            "duration": row["duration"],
            "text": row["text"],
            "tokens": len(row["text"]) // 4,
        }
        for number, row in enumerate(draw.choices(pool, k=BLOCK))
    ]


def as_cut(row: Row) -> Row:
    name, span = row["audio_filepath"], {"start": 0, "duration": row["duration"], "channel": 0}
    recording = {
        "id": name,
        "sources": [{"type": "file", "channels": [0], "source": name}],
        "sampling_rate": 16000,
        "num_samples": round(row["duration"] * 16000),
        "duration": row["duration"],
        "channel_ids": [0],
    }
    said = {"id": name, "recording_id": name, **span, "text": row["text"]}
    rest = {"recording": recording, "custom": {"tokens": row["tokens"]}, "type": "MonoCut"}
    return {"id": name, **span, "supervisions": [said], **rest}


def save(name: str, rows: list[Row], count: int) -> str:
    block = "".join(json.dumps(row) + "\n" for row in rows).encode()
    block = gzip.compress(block, 6) if name.endswith(".gz") else block
    with open(name, "wb") as file:
        file.writelines([block] * (count // len(rows)))
    return name


def save_profile() -> None:
    """Each example takes 30 kB a frame of audio and 600 kB a token of text."""
    nodes = [{"product": [1, 2]}, {"product": [1, 3]}]
    moments = [{"bytes": [[1e9, 0], [3e4, 5], [6e5, 6]]}]
    formula = {"steps": [1, 1, 1], "nodes": nodes, "moments": moments, "margin": 1}
    dims = [{"name": "audio", "largest": 6000}, {"name": "text", "largest": 1000}]
    saved = {"oomless_profile": 1, "dims": dims, "formula": formula}
    Path("profile.json").write_text(json.dumps(saved))


def plan(*arguments: str, budget: str = "20GiB") -> Row:
    verb = [*COMMAND, "--budget", budget, "--json", "-"]
    process = subprocess.run([*verb, *arguments], stdout=subprocess.PIPE, check=False)
    report: Row = json.loads(process.stdout)
    return report


def rate(count: int, work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return count / (time.perf_counter() - start)


def show(name: str, ours: float, **peers: float) -> None:
    others = (f"{peer} {speed / 1e6:.3f} ({ours / speed:.1f}x)" for peer, speed in peers.items())
    print(f"{name:24} million rows a second: oomless {ours / 1e6:.2f}, {', '.join(others)}")


def read(rows: list[Row], count: int) -> None:
    names = ["pandas", "lhotse", "pyarrow", "pyarrow.json", "pyarrow.csv", "pyarrow.parquet"]
    pandas, lhotse, arrow, arrow_json, arrow_csv, parquet = map(importlib.import_module, names)
    few = max(count // SLOW_SHARE // BLOCK, 1) * BLOCK
    wanted = ["duration", "tokens"]
    schema = arrow.schema([("duration", arrow.float64()), ("tokens", arrow.int32())])
    options = arrow_json.ParseOptions(schema, unexpected_field_behavior="ignore")

    def ours(path: str, rows: int = count) -> float:
        verb = [*COMMAND, "--budget", "20GiB", "--length", "text=tokens", path]
        run = partial(subprocess.run, capture_output=True)
        whole = rows / rate(rows, partial(run, verb, check=True))
        print(f"{path:24} the whole plan of {rows:,} rows: {whole:.1f} s")
        # A missing second manifest ends the command once the first has been read.
        return rate(rows, partial(run, [*verb, "missing"]))

    for name in ["nemo.jsonl", "nemo.jsonl.gz"]:
        small = save(f"few.{name}", rows, few)
        show(
            name,
            ours(save(name, rows, count)),
            pyarrow=rate(count, partial(arrow_json.read_json, name, parse_options=options)),
            pandas=rate(few, partial(pandas.read_json, small, lines=True)),
        )
        os.remove(name)

    cuts = [as_cut(row) for row in rows]
    small = lhotse.CutSet.from_jsonl_lazy(save("few.cuts.jsonl.gz", cuts, few))
    show(
        "cuts.jsonl.gz",
        ours(save("cuts.jsonl.gz", cuts, few * 5), few * 5),
        lhotse=rate(few, lambda: [(cut.duration, cut.tokens) for cut in small]),
    )

    table = arrow.concat_tables([arrow.Table.from_pylist(rows).drop(["text"])] * (count // BLOCK))
    arrow_csv.write_csv(table, "a.csv", arrow_csv.WriteOptions(quoting_style="none"))
    parquet.write_table(table, "a.parquet")
    columns = arrow_csv.ConvertOptions(include_columns=wanted)
    show(
        "CSV",
        ours("a.csv"),
        pyarrow=rate(count, lambda: arrow_csv.read_csv("a.csv", convert_options=columns)),
        pandas=rate(count, lambda: pandas.read_csv("a.csv", usecols=wanted)),
    )
    peer = rate(count, lambda: parquet.read_table("a.parquet", columns=wanted))
    show("Parquet", ours("a.parquet"), pyarrow=peer)


def tokens(rows: list[Row], count: int) -> None:
    transformers = importlib.import_module("transformers")
    count = max(count // 10 // BLOCK, 1) * BLOCK
    texts = [row["text"] for row in rows]
    checked = AWKWARD + texts[: NAMED - len(AWKWARD)]
    save("checked.jsonl", [{"duration": 1, "text": text} for text in checked], NAMED)
    save("texts.jsonl", rows, count)
    for name in TOKENIZERS:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        named = plan("checked.jsonl", "--tokenizer", name, budget="1")["outliers"]
        ours = {example["line"]: example["lengths"]["text"] for example in named}
        theirs = dict(enumerate(map(len, tokenizer(checked)["input_ids"]), 1))
        print(f"{name}: {sum(ours[line] == theirs[line] for line in theirs)} of {NAMED} equal")
        backend = tokenizer.backend_tokenizer
        encode = getattr(backend, "encode_batch_fast", backend.encode_batch)
        show(
            name.split("/")[1],
            rate(count, partial(plan, "texts.jsonl", "--tokenizer", name)),
            tokenizers=rate(BLOCK, partial(encode, texts)),
        )


def main() -> None:
    parts = {"read": read, "tokens": tokens}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--manifest", type=Path)
    arguments = parser.parse_args()
    rows = draw_rows(arguments.manifest)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        save_profile()
        for part in arguments.parts:
            parts[part](rows, max(arguments.rows // BLOCK, 1) * BLOCK)


if __name__ == "__main__":
    main()
