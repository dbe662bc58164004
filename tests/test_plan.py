"""`oomless plan`, on manifests that Lhotse and Arrow wrote, with tables that Lhotse samples."""

import bisect
import csv
import gzip
import json
import math
import os
import random
import shlex
from decimal import Decimal
from pathlib import Path

import oomless
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from helpers import call

BUDGET = 60_000_000
AUDIO = ("--length", "audio=duration*100")
WORDS = ["one", "two", "three", "four"]


def save_profile(dims, **bytes_by_product):
    """A profile of 1 MB and, for each example, so many bytes times a product such as audio_text."""
    nodes, terms = [], [[1e6, 0]]
    for product, size in bytes_by_product.items():
        value = 1
        for name in product.split("_"):
            nodes.append({"product": [value, 2 + list(dims).index(name)]})
            value = 4 + len(nodes)
        terms.append([size, value])
    formula = {"steps": [1, 1, 1], "nodes": nodes, "moments": [{"bytes": terms}], "margin": 1}
    sizes = [{"name": name, "largest": largest} for name, largest in dims.items()]
    saved = {"oomless_profile": 1, "dims": sizes, "formula": formula}
    Path("profile.json").write_text(json.dumps(saved))
    return oomless.Profile.load("profile.json")


@pytest.fixture(autouse=True)
def profile(_own_folders, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    return save_profile({"audio": 3000, "text": 800}, audio=500, text=3000, audio_text=10)


def plan(*arguments, budget=BUDGET, **options):
    verb = ["oomless", "plan", "--profile", "profile.json", "--budget", budget]
    return call(*verb, *arguments, **options)


def report(*arguments, status=0, **options):
    process = plan(*arguments, "--json", "-", **options)
    assert process.returncode == status, process.stderr + process.stdout
    return json.loads(process.stdout)


def table(*arguments):
    process = plan(*arguments)
    assert process.returncode == 0, process.stderr
    return yaml.safe_load(process.stdout)


def lengths_of(path, *arguments):
    """Each example's lengths by its name. With no memory at all, the report names every one."""
    named = report(path, *arguments, budget=1, status=1)["outliers"]
    return {each["name"]: tuple(each["lengths"].values()) for each in named}


def speech(count, long_texts=0):
    draw = random.Random(count)
    durations = [round(min(draw.lognormvariate(1.8, 0.6), 30), 2) for _ in range(count)]
    rows = [
        {"id": f"utt{n}", "duration": seconds, "text": int(seconds * draw.uniform(2, 4)) + 1}
        for n, seconds in enumerate(durations)
    ]
    for row in rows[:long_texts]:
        row["text"] = 500
    return rows


def save(rows, path="train.jsonl"):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def tokenizer():
    """A token a word, and one at the end. It asks to be cut and padded, as many do."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    vocabulary = {word: index for index, word in enumerate(["<unk>", "</s>", *WORDS])}
    made = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    made.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    made.enable_truncation(3)
    made.enable_padding(length=3)
    Path("model").mkdir()
    made.save("model/tokenizer.json")
    return ("--tokenizer", "model")


def test_the_answer_is_first_and_is_what_the_sampler_gives(profile):
    rows = speech(3000, long_texts=2)
    lengths = {
        "audio": [math.ceil(row["duration"] * 100) for row in rows],
        "text": [row["text"] for row in rows],
    }
    batches = list(oomless.BudgetSampler(lengths, profile, budget=BUDGET))
    epoch = report(save(rows), *AUDIO)["epoch"]
    assert epoch["steps"] == len(batches)
    padded = sum(len(batch) * max(lengths["text"][n] for n in batch) for batch in batches)
    assert epoch["padding"]["text"] == pytest.approx(1 - sum(lengths["text"]) / padded)

    lines = plan("train.jsonl", *AUDIO).stdout.splitlines()
    assert lines[0].startswith(f"oomless: {len(batches)} steps an epoch")
    assert any("utt1  train.jsonl:2" in line for line in lines)
    assert len(lines) <= 24 and max(map(len, lines)) <= 96


def test_ranks_share_an_epoch_and_the_default_allocator_takes_more_steps(monkeypatch):
    def steps(*arguments):
        return report("train.jsonl", *AUDIO, *arguments)["epoch"]["steps"]

    save(speech(3000))
    expandable = steps()
    assert steps("--ranks", 4) == math.ceil(expandable / 4)
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF")
    assert steps() > expandable == steps("--allocator", "expandable")


def test_every_format_gives_the_same_plan():
    rows = speech(2500, long_texts=1)
    Path("a.json.gz").write_bytes(gzip.compress(Path(save(rows)).read_bytes()))
    for shard in range(10):
        save(rows[shard * 250 :][:250], f"shard_{shard + 5:02}.json")
    for name, separator, encoding in [("a.csv", ",", "utf-8-sig"), ("a.tsv", "\t", "utf-16")]:
        with open(name, "w", newline="", encoding=encoding) as file:
            writer = csv.DictWriter(file, list(rows[0]), delimiter=separator)
            writer.writeheader()
            writer.writerows(rows)
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet", row_group_size=1100, compression="zstd")

    def gist(path, **options):
        found = report(path, *AUDIO, **options)
        return found["epoch"], [each["name"] for each in found["outliers"]]

    expected = gist("train.jsonl")
    for path in ["a.json.gz", "shard__OP_05..14_CL_.json", "a.csv", "a.tsv", "a.parquet"]:
        assert gist(path) == expected, path
    assert gist("-", input=Path("train.jsonl").read_text()) == expected


def test_parquet_lists_structs_and_decimals_are_lengths(tokenizer):
    columns = {
        "id": [7, 8],
        "input_ids": [[1, 2, None], []],
        "meta": [{"seconds": Decimal("1.25")}, {"seconds": Decimal("2.50")}],
        "messages": [[{"content": "one two"}, {"content": "four"}], [{"content": "one"}]],
        "is_good": [True, False],
    }
    pq.write_table(pa.table(columns), "a.parquet")
    audio = ("--length", "audio=meta.seconds*100")
    assert lengths_of("a.parquet", *audio, "-l", "text=input_ids") == {"7": (125, 3), "8": (250, 0)}
    found = lengths_of("a.parquet", *audio, "-l", "text=messages.content", *tokenizer)
    assert found == {"7": (125, 4), "8": (250, 2)}


def cut(name, duration, *texts):
    from lhotse import MonoCut, SupervisionSegment
    from lhotse.testing.dummies import dummy_recording

    recording = dummy_recording(0, duration=60)
    said = [SupervisionSegment(name, recording.id, 0, duration, text=text) for text in texts]
    return MonoCut(name, 0, duration, 0, supervisions=said, recording=recording)


def test_lhotse_s_cuts_have_the_durations_and_texts_that_lhotse_gives_them(tokenizer):
    from lhotse import CutSet, SupervisionSet
    from lhotse.cut import PaddingCut

    one, two = cut("one", 2.5, "one two", "three"), cut("two", 1.25, "four")
    cuts = [
        one,
        cut("silent", 3.0),
        one.mix(two, offset_other_by=2.0).with_id("mixed"),
        two.pad(7.0).with_id("padded"),
        PaddingCut("padding", 0.5, 16000, 0),
    ]
    CutSet.from_cuts(cuts).to_file("cuts.jsonl.gz")
    assert lengths_of("cuts.jsonl.gz", *AUDIO, *tokenizer) == {
        each.id: (each.duration * 100, 1 + sum(len(s.text.split()) for s in each.supervisions))
        for each in cuts
    }
    SupervisionSet.from_segments(two.supervisions).to_file("supervisions.jsonl")
    assert lengths_of("supervisions.jsonl", *AUDIO, *tokenizer) == {"two": (125, 2)}


def test_a_tokenizer_is_found_in_the_hub_s_cache(tokenizer):
    model = Path("home/hub/models--owner--tiny")
    (model / "refs").mkdir(parents=True)
    (model / "refs/main").write_text("abc")
    (model / "snapshots").mkdir()
    Path("model").rename(model / "snapshots/abc")
    save([{"duration": 1, "text": "one two three four five"}, {"duration": 1, "text": "1984"}] * 2)
    env = {name: value for name, value in os.environ.items() if "HUB_CACHE" not in name}
    env["HF_HOME"] = "home"
    for name in ["owner/tiny", "tiny"]:
        found = report(
            "train.jsonl", *AUDIO, "-l", "text=tokens(text)", "--tokenizer", name, env=env
        )
        assert found["dims"][1]["longest"] == 6
    missing = plan("train.jsonl", *AUDIO, "--tokenizer", "owner/huge", env=env)
    assert "hf download owner/huge tokenizer.json" in missing.stderr


def test_names_that_do_not_match_get_the_columns_and_a_command_that_works(tokenizer):
    save([{"audio": "a.wav", "duration": 21.5, "sentence": "one two"}], "my data.json")
    refused = plan("my data.json", *tokenizer)
    assert refused.returncode == 2
    assert "audio, duration (number), sentence (text)" in refused.stderr
    command = next(line for line in refused.stderr.splitlines() if "Try" in line)
    works = call(*shlex.split(command)[1:])
    assert "audio = duration*100" in works.stdout and "text = tokens(sentence)" in works.stdout


@pytest.mark.parametrize(
    ("value", "why"), [(None, "missing"), (-1.5, "negative"), (math.nan, "NaN")]
)
def test_a_bad_length_is_an_error_with_its_file_and_line(value, why):
    rows = speech(400)
    rows[300]["duration"] = value
    save(rows, "bad.jsonl")
    Path("bad.csv").write_text(
        "duration,text\n" + "".join(f"{row['duration'] or ''},1\n" for row in rows)
    )
    pq.write_table(pa.Table.from_pylist(rows), "bad.parquet", row_group_size=128)
    for place in ["bad.jsonl:301", "bad.csv:302", "bad.parquet:301"]:
        refused = plan(save(speech(9)), place.split(":")[0], *AUDIO)
        assert refused.returncode == 2
        assert refused.stderr.startswith(f"oomless: {place}: duration is {why}")


def test_what_cannot_fit_is_named_and_no_table_hides_it():
    rows = [*speech(500), {"id": "book\x1b[2J\n", "duration": 99.0, "text": 5}]
    save([*rows, {"duration": None, "_skipme": "low quality"}])
    refused = plan("train.jsonl", *AUDIO, "--format", "nemo")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert refused.stderr.startswith("oomless: 1 example does not fit")
    assert "book [2J   train.jsonl:501" in refused.stderr and "1 marked _skipme" in refused.stderr
    alone = table("train.jsonl", *AUDIO, "--format", "nemo", "--outliers", "alone")
    assert alone["max_duration"] >= 99 and alone["bucket_batch_size"][-1] == 1
    skipped = table("train.jsonl", *AUDIO, "--format", "nemo", "--outliers", "skip")
    assert skipped["max_duration"] <= 30


def sampled(rows, config, measure):
    """The rows of each batch that Lhotse's sampler makes. `measure` is what NeMo's would."""
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler
    from lhotse.dataset.sampling.dynamic_bucketing import FixedBucketBatchSizeConstraint

    class Measured(FixedBucketBatchSizeConstraint):
        def measure_length(self, example):
            return measure(rows[int(example.id)])

        def select_bucket(self, buckets, example=None, example_len=None):
            length = example_len or self.measure_length(example)
            if not isinstance(length, list):
                return super().select_bucket(buckets, example_len=length)
            # The strict way, which drops the most: only the nearest duration's buckets count.
            nearest = buckets[bisect.bisect_left(buckets, length[:1])][0]
            index = bisect.bisect_left(buckets, [nearest, length[1]])
            assert buckets[index][0] == nearest
            return index

    bins, sizes = config["bucket_duration_bins"], config["bucket_batch_size"]
    constraint = (Measured if measure else FixedBucketBatchSizeConstraint)(bins, sizes)
    cuts = CutSet(MonoCut(str(n), 0, row.get("duration", 1), 0) for n, row in enumerate(rows))
    sampler = DynamicBucketingSampler(cuts, constraint=constraint, duration_bins=bins, shuffle=True)
    batches = [[rows[int(each.id)] for each in batch] for batch in sampler]
    assert sorted(row["id"] for batch in batches for row in batch) == sorted(r["id"] for r in rows)
    return batches


def peak(profile, batch):
    audio = max(math.ceil(row["duration"] * 100) for row in batch)
    return profile.peak(len(batch), audio=audio, text=max(row["text"] for row in batch))


def test_lhotse_takes_the_tables_drops_nothing_and_every_batch_fits(profile):
    rows = speech(1500, long_texts=4)
    save(rows)
    steps = []
    for name, measure in [("nemo-1d", None), ("nemo", lambda row: [row["duration"], row["text"]])]:
        batches = sampled(rows, table("train.jsonl", *AUDIO, "--format", name), measure)
        peaks = [peak(profile, batch) for batch in batches]
        assert 0.9 * BUDGET < max(peaks) <= BUDGET
        assert plan("train.jsonl", *AUDIO, "--format", name, "-o", "t.yaml").returncode == 0
        audited = report("train.jsonl", *AUDIO, "--audit", "t.yaml")["table"]
        assert audited["epoch"]["steps"] == len(batches)
        steps.append(len(batches))
    assert steps[1] < steps[0]


def test_speechlm2_s_buckets_hold_the_worst_mix_of_audio_and_text(tokenizer):
    profile = save_profile({"audio": 4000, "text": 500, "total": 1000}, audio=2000, total=9000)
    draw, rows = random.Random(0), []
    for number in range(600):
        clips = [round(draw.uniform(0.5, 15), 2) for _ in range(draw.randrange(3))]
        words = draw.randrange(1, 300)
        turns = [{"value": "a.wav", "duration": seconds, "type": "audio"} for seconds in clips]
        turns.append({"value": "one " * words, "from": "Assistant", "type": "text"})
        audio = sum(math.ceil(seconds * 100) for seconds in clips)
        total = sum(math.ceil(seconds / 0.08) for seconds in clips) + words + 1
        lengths = {"audio": audio, "text": words + 1, "total": total}
        rows.append({"id": f"talk{number}", "conversations": turns, "expected": lengths})
    save({key: row[key] for key in ("id", "conversations")} for row in rows)
    total = ("--length", "total=duration/0.08+text")
    assert lengths_of("train.jsonl", *AUDIO, *total, *tokenizer) == {
        row["id"]: tuple(row["expected"].values()) for row in rows
    }
    config = table("train.jsonl", *AUDIO, *total, *tokenizer, "--format", "nemo")
    assert config["token_equivalent_duration"] == 0.08 and config["use_multimodal_sampling"]
    assert config["max_tokens"] == config["bucket_duration_bins"][-1]
    # NeMo counts a prompt's few tokens as well, and may not count the last one.
    for unseen in (0, 10, -1):
        for batch in sampled(rows, config, lambda row, n=unseen: row["expected"]["total"] + n):
            shape = {dim: max(row["expected"][dim] for row in batch) for dim in profile.dims}
            assert profile.peak(len(batch), **shape) <= BUDGET


def test_an_audit_finds_the_batches_that_will_not_fit_and_what_is_dropped(profile):
    rows = speech(3000, long_texts=30)
    bins = [5.0, 10.0, 20.0]
    sizes = [profile.max_batch(0.9 * BUDGET, audio=100 * end, text=12 * end) for end in bins]
    printed = f"The final profile is:\n\tbucket_duration_bins={bins}\n\tbucket_batch_size={sizes}\n"
    Path("oomptimizer.log").write_text(printed)
    audited = report(save(rows), *AUDIO, "--audit", "oomptimizer.log", status=1)["table"]
    beyond = [row["id"] for row in rows if row["duration"] > 20]
    assert [each["name"] for each in audited["dropped_examples"]] == beyond
    kept = [row for row in rows if row["duration"] <= 20]
    batches = sampled(kept, {"bucket_duration_bins": bins, "bucket_batch_size": sizes}, None)
    share = sum(peak(profile, batch) > BUDGET for batch in batches) / len(batches)
    assert share > 0.1 and audited["over_budget"] == pytest.approx(share, abs=0.08)
    headline = plan("train.jsonl", *AUDIO, "--audit", "oomptimizer.log").stdout.splitlines()[0]
    assert "will not fit" in headline and f"{len(beyond)} examples are dropped" in headline
