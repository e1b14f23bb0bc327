"""Writers that are killed, run out of disk, or meet other writers and readers."""

import multiprocessing
import os
import random
import resource
import shutil
import time

import pytest
import torch

from tests.support.documents import prose, write_pdf
from tests.support.processes import BIN, run
from tests.support.s3 import serve_s3
from ultravbert import Index
from ultravbert.search import writing

FILES, PAGES = 10, 3
# Children start from a process that has the libraries loaded, and so take no seconds each.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["ultravbert.search.writing"])


@pytest.fixture
def docs(tmp_path):
    for number in range(FILES):
        write_pdf(tmp_path / "docs" / f"{number}.pdf", [f"common {prose(number * PAGES + n)}" for n in range(PAGES)])
    return tmp_path / "docs"


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    if (program := shutil.which("weed")) is None:
        pytest.skip("needs SeaweedFS: put its `weed` on the PATH, as .ci/run does")
    with serve_s3(program, tmp_path_factory.mktemp("s3")) as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield variables


def write(location, model, docs, variables, ready, file_size_limit):
    os.environ.update(variables)
    torch.set_num_threads(1)
    writing._COMMIT_PAGES, writing._COMMITS_BETWEEN_UPKEEP = 1, 3
    if file_size_limit:
        # pytest captures output in a file, which the limit would hit first.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))
    try:
        Index(location, model).update(docs, on_progress=lambda *_: ready.set())
    except OSError as error:
        raise SystemExit(28 if "too large" in str(error) else str(error)) from error


def start(location, model, docs, variables=(), file_size_limit=None):
    ready = PROCESSES.Event()
    process = PROCESSES.Process(target=write, args=(location, model, docs, dict(variables), ready, file_size_limit))
    process.ready = ready
    process.start()
    return process


def whole_files(location):
    index = Index(location)
    files = len(index.files())
    assert len(index) == PAGES * files
    assert not files or len({hit[:2] for hit in index.search("common", 1000, "text")}) == PAGES * files
    return files


def test_sigkill_at_any_moment(tmp_path, docs, retrievers):
    rng, seen = random.Random(0), []
    for _ in range(12):
        writer = start(tmp_path / "index", retrievers["col"], docs)
        while writer.is_alive() and not writer.ready.wait(0.01):
            pass
        time.sleep(rng.uniform(0, 0.15))
        writer.kill()
        writer.join()
        seen.append(whole_files(tmp_path / "index"))
    assert seen == sorted(seen) and seen[0] < FILES
    assert Index(tmp_path / "index").update(docs).encoded == FILES - seen[-1]
    assert whole_files(tmp_path / "index") == FILES


def test_an_index_killed_while_it_was_created(tmp_path, docs, retrievers):
    (tmp_path / "index" / "pages.lance" / "_versions").mkdir(parents=True)
    assert whole_files(tmp_path / "index") == 0
    Index(tmp_path / "index", retrievers["col"]).update(docs)
    assert whole_files(tmp_path / "index") == FILES


@pytest.mark.parametrize("limit", [100, 5000, 30_000])
def test_a_full_disk(tmp_path, docs, retrievers, limit):
    writer = start(tmp_path / "index", retrievers["col"], docs, file_size_limit=limit)
    writer.join()
    assert writer.exitcode == 28 and whole_files(tmp_path / "index") < FILES
    Index(tmp_path / "index", retrievers["col"]).update(docs)
    assert whole_files(tmp_path / "index") == FILES


@pytest.mark.parametrize("storage", ["folder", "s3"])
def test_two_writers_of_the_same_files_and_a_reader(tmp_path, docs, retrievers, request, storage):
    location, variables = (
        ("s3://pages/race", request.getfixturevalue("s3")) if storage == "s3" else (tmp_path / "i", ())
    )
    writers, reader, sizes = [start(location, retrievers["col"], docs, variables) for _ in "ab"], Index(location), []
    while any(writer.is_alive() for writer in writers):
        if len(reader):
            hits = reader.search("common", 1000)
            assert len({hit[:2] for hit in hits}) == len(hits) and len(hits) % PAGES == 0
            sizes.append(len(hits))
        time.sleep(0.02)
    assert [writer.exitcode for writer in writers] == [0, 0] and sizes
    assert whole_files(location) == FILES


def test_workers_share_out_the_files_on_s3(s3, docs, retrievers, tmp_path):
    launch = (BIN / "torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, "-m", "ultravbert")
    options = ("--index", "s3://pages/shared", "--model", retrievers["col"])
    lines = run(*launch, "index", docs, *options, cwd=tmp_path, CUDA_VISIBLE_DEVICES="").stdout.splitlines()
    assert len(lines) == 2 and sum(int(line.split()[1]) for line in lines) == FILES == whole_files("s3://pages/shared")
    (docs / "0.pdf").unlink()
    assert Index("s3://pages/shared").update(docs).removed == 1
    with pytest.raises(OSError, match="s3://no-such-bucket/x"):
        Index("s3://no-such-bucket/x", retrievers["col"]).update(docs)
