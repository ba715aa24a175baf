"""Image files and scanned pages, with a model that can see."""

import pytest
from data.pictures import scenes

import strata
from strata import batch
from strata.quant import convert

FIRST, SECOND = (scenes.static(300, 240, seed) for seed in (0, 1))
ROWS = 9 * 8  # of each
QUESTIONS = {"which": batch.Question("Which?", choices=["ab", "no"])}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    root = tmp_path_factory.mktemp("seeing")
    return convert(scenes.save(root / "checkpoint", "qwen35"), root / "model.gguf")


@pytest.fixture(scope="module")
def model(path):
    with strata.Model(path, threads=1) as opened:
        yield opened


def rows_of(model, documents, out, **options):
    rows = []
    options = {"max_tokens": 4} | options
    batch.run(model, documents, QUESTIONS, out=out, on_row=rows.append, progress=False, **options)
    return rows


def test_image_files_are_read_and_answered_again_only_when_they_change(model, tmp_path):
    folder = tmp_path / "scans"
    folder.mkdir()
    FIRST.save(folder / "a.png")
    SECOND.save(folder / "b.png")
    FIRST.save(folder / "pages.tiff", save_all=True, append_images=[SECOND.copy(), FIRST.copy()])
    FIRST.resize((900, 4)).save(folder / "ribbon.png")
    (folder / "torn.png").write_bytes((folder / "a.png").read_bytes()[:-3000])
    rows = {row["document"].rpartition("/")[2]: row for row in rows_of(model, folder, tmp_path / "o.jsonl")}
    assert "200 times" in rows.pop("ribbon.png")["error"]
    assert "truncated" in rows.pop("torn.png")["error"]
    assert not any(row["error"] for row in rows.values())
    assert len({row["probabilities"]["ab"] for row in rows.values()}) == 3

    estimates = [batch.dry_run(model, folder / name, QUESTIONS).tokens for name in ("a.png", "pages.tiff")]
    assert 2 * ROWS < estimates[1] - estimates[0] < 3 * ROWS
    FIRST.rotate(180).save(folder / "a.png")
    (again,) = (row for row in rows_of(model, folder, tmp_path / "o.jsonl") if not row["error"])
    assert again["document"].endswith("a.png")
    assert again["probabilities"] != rows["a.png"]["probabilities"]


def test_scanned_pages_are_shown_and_a_long_scan_is_split_between_them(model, path, tmp_path):
    pytest.importorskip("pypdfium2")
    scan = tmp_path / "scan.pdf"
    FIRST.save(scan, save_all=True, append_images=[SECOND.copy(), FIRST.rotate(180)] * 12, resolution=150)
    estimate = batch.dry_run(model, scan, "What?")
    assert estimate.tokens > 25 * ROWS
    assert not estimate.left_out
    with strata.Model(path, context=1600, threads=1) as small:
        (row,) = rows_of(small, scan, tmp_path / "o.jsonl", overflow="split", max_tokens=100)
    assert not row["error"]
    assert len(row["parts"]) > 1
    with strata.Model(path, vision=None, threads=1) as blind:
        assert "run OCR first" in batch.dry_run(blind, scan, "What?").unreadable[scan.as_posix()]
