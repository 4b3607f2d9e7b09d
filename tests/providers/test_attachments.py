"""Images and PDFs: stored once, reserved by what they show, and refused early if they are wrong."""

import io
import random
import sqlite3
from pathlib import Path

import pytest
from PIL import ExifTags, Image
from providers.refusals import images_in
from providers.stand_in import MODELS
from pypdf import PdfWriter

import rondel
from rondel import InputError
from support import histories_of, history_bytes


def noise(name, side=64):
    Image.frombytes("RGB", (side, side), random.Random(name).randbytes(3 * side * side)).save(name)
    return name


def blank_pdf(pages, password=None):
    writer, out = PdfWriter(), io.BytesIO()
    for _ in range(pages):
        writer.add_blank_page(612, 792)
    if password:
        writer.encrypt(password)
    writer.write(out)
    return out.getvalue()


@pytest.mark.sqlite
@pytest.mark.long
def test_ten_turns_about_a_3_mb_image_store_it_once_and_fit_three_times_their_bill(
    client, provider, on_protocol, reader
):
    provider.script("A remark on the scan. " * 40)
    ask = {"prompt": "What else?", "attach": [noise("scan.png", 1024)], "thread": "chat", "max_tokens": 300}
    source = on_protocol({"repeat": {"times": 10, "steps": [ask]}})
    first = client.run(source)
    with sqlite3.connect("rondel.db") as store:
        stored = sum(len(line) for line in store.iterdump())
    size = Path("scan.png").stat().st_size
    assert 3e6 < size < stored < 1.5 * size
    assert len(history_bytes(histories_of(reader.row(first.id)))) < 100_000
    assert first.cost.usd == provider.usd
    assert (provider.refused, first.turns) == ([], 10)
    assert client.run(source, max_usd=float(3 * first.cost.usd)).stop_reason == "finished"


def test_an_image_that_claude_would_refuse_is_scaled_down(client, provider):
    provider.script("seen")
    on_its_side = Image.Exif()
    on_its_side[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (9000, 90)).save("turned.jpg", exif=on_its_side)
    Image.new("P", (2500, 50)).save("wide.gif")
    few = ["turned.jpg", "wide.gif", noise("heavy.png", 1200)]
    many = ["wide.gif", *(noise(f"{number}.png", 8) for number in range(20))]
    steps = [{"prompt": "Look.", "attach": files} for files in (few, many)]
    run = client.run({"model": MODELS["messages"], "steps": steps})
    assert (run.output, provider.refused) == ("seen", [])
    first, second = ([image.size for image, _ in images_in(each.body)] for each in provider.requests)
    assert first[:2] == [(80, 8000), (2500, 50)] and 1000 < first[2][0] == first[2][1] < 1200
    assert second[:2] == [(2000, 40), (8, 8)]


def test_a_judge_is_shown_the_files_of_the_step_that_it_judges(client, provider):
    provider.script("The total is 12.")
    provider.when("strict judge", {"reasoning": "So the scan says.", "answered": True})
    provider.when("Is it polite?", "Yes.")
    read = {"prompt": "What is the total?", "attach": [noise("scan.png")]}
    until = [{"judge": {}}, {"judge": {"ask": "Is it polite?"}}]
    run = client.run({"model": MODELS["messages"], "steps": [{"repeat": {"until": until, "steps": [read]}}]})
    assert (run.output, provider.refused) == ("The total is 12.", [])
    assert [len(images_in(request.body)) for request in provider.requests] == [1, 1, 0]
    assert "<request>\nWhat is the total?\n</request>" in provider.requests[1].prompt


def test_an_agents_judge_is_shown_the_file_in_its_message(engine, provider):
    provider.script("The total is 12.")
    provider.when("JSON Schema", {"reasoning": "So the scan says.", "answered": True})
    judged = rondel.AgentLoopMiddleware.with_judge(MODELS["messages"])
    rondel.Agent(MODELS["messages"], middleware=[judged]).start(["Read this.", Path(noise("scan.png"))])
    assert [len(images_in(request.body)) for request in provider.requests] == [1, 1]


def test_a_pdf_is_reserved_by_its_pages(client, provider, on_protocol):
    provider.script("fine")
    Path("long.pdf").write_bytes(blank_pdf(100))
    ask = {"prompt": "Sum it up.", "attach": ["long.pdf"], "max_tokens": 50}
    assert client.run(on_protocol(ask, budget={"tokens": 200_000})).stop_reason == "budget"
    assert provider.requests == []
    assert client.run(on_protocol(ask)).cost.input_tokens > 200_000


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"", "not a PNG, JPEG"),
        (b"Just text.", "not a PNG, JPEG"),
        (b"%PDF-1.7 and no more", "PDF cannot be read"),
        (blank_pdf(1, "secret"), "encrypted"),
        (blank_pdf(601), "601 pages"),
        (b"\0" * 21_000_000, "over the limit of 20 MB"),
    ],
    ids=["missing", "empty", "text", "damaged", "encrypted", "long", "large"],
)
def test_a_wrong_file_is_refused_before_any_call(client, provider, content, cause):
    if content is not None:
        Path("scan.png").write_bytes(content)
    steps = [{"prompt": "First."}, {"prompt": "Look.", "attach": ["scan.png"]}]
    with pytest.raises(InputError, match=f"scan.png.*{cause}"):
        client.run({"model": MODELS["messages"], "steps": steps})
    assert provider.requests == []


def test_a_path_from_an_item_is_read_at_its_step_and_only_inside_the_workspace(client, provider):
    provider.script("seen")
    Path("scans").mkdir()
    noise("scans/a.jpg"), noise("outside.png")
    ask = {"prompt": "Look.", "attach": ["{{ item }}"], "workspace": "scans"}
    each = {"for_each": {"over": "input", "steps": [ask]}, "on_error": "continue"}
    run = client.run({"model": MODELS["messages"], "steps": [each]}, ["a.jpg", "b.jpg", "../outside.png"])
    assert run.output == ["seen", None, None]
    (request,) = provider.requests
    assert request.body["messages"][0]["content"][-1]["source"]["media_type"] == "image/jpeg"


def test_an_agents_session_keeps_a_file_that_has_since_gone(engine, provider):
    provider.script("seen")
    agent = rondel.Agent(rondel.ChatClient(MODELS["responses"], reasoning="low"))
    session = agent.create_session()
    agent.start(["Read this.", Path(noise("scan.png"))], session=session)
    Path("scan.png").unlink()
    assert agent.start("And again?", session=session).text == "seen"
    assert [str(request.body).count("data:image/png") for request in provider.requests] == [1, 1]
    assert provider.refused == []
