"""The page of `tqlite report`, in headless Chromium."""

import math
import shutil

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from reports import byte_tokenizer, put_step, report

import tqlite

HOSTILE = "</script><img src=x onerror=alert(1)>${alert(2)}<!--"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("this needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """It opens a report. The page must load nothing else, and cause no error or dialog."""
    page, events = browser.new_page(), []
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, events.append)
    page.on(
        "request",
        lambda request: request.url.startswith(("file:", "data:")) or events.append(request),
    )

    def open_report(made, width=1400):
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(made.file.as_uri())
        page.wait_for_selector("main[aria-busy=false]")
        return page

    yield open_report
    page.close()
    assert events == []


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its second prompt collapses in step 3, which a second attempt does again."""
    folder = tmp_path_factory.mktemp("run")
    path, tokenizer = folder / "store", byte_tokenizer(folder)
    for steps in ({1: (1, 3, 2), 2: (2, 4, 2), 3: (3, 0, 1)}, {3: (2, 1, 3), 4: (4, 2, 3)}):
        with tqlite.program_environment(path), tqlite.open(path, keep_cleared=True) as store:
            for step, right in steps.items():
                put_step(store, tokenizer, step, right)
    with tqlite.open(path) as store:
        log_probs = store.kv_batch_get("4-2_1", "train")["log_probs"][0].clone()
        store.kv_put(
            "4-2_1", "train", {"log_probs": log_probs.index_fill(0, torch.tensor(1), math.nan)}
        )
    return report(path, "--cleared", "--tokenizer", folder)


def test_a_click_on_a_curve_shows_that_steps_prompts_with_rollouts_side_by_side(visit, run):
    page = visit(run)
    expect(page.locator(".legend span")).to_have_text(["attempt 1", "attempt 2"])
    expect(page.locator(".group")).to_have_count(3)
    page.locator("figure").first.locator("circle").nth(1).click()
    expect(page.locator("figure output").first).to_have_text("0.6667 at global_steps 2, attempt 1")
    group = page.locator(".group").nth(1)
    expect(group.locator("header").first).to_contain_text("mean 1no variance")
    expect(group.locator(".turn")).to_have_text(["systembe brief", "userquestion 1"])
    assert group.locator("img").evaluate("image => image.naturalWidth") == 30
    expect(group.locator(".rollout .text").first).to_have_text("yes 2-1 سلام 👩‍💻")
    assert len({card.bounding_box()["y"] for card in group.locator(".rollout").all()}) == 1
    expect(page.get_by_text("tools_kwargs")).to_have_count(0)
    group.locator(".prompt summary").click()
    expect(page.get_by_text("tools_kwargs")).to_be_visible()
    page.get_by_label("Next step").click()
    expect(page.locator(".rollout .text").first).to_contain_text("3-0")


def test_sorting_searching_and_following_a_prompt(visit, run):
    page = visit(run)
    texts = page.locator(".rollout .text")
    page.get_by_label("Step", exact=True).select_option("all")
    page.get_by_label("Prompts").select_option("largest fall")
    expect(page.locator(".group header").first).to_contain_text("-1 since it last ran")
    page.get_by_label("Rollouts").select_option("longest")
    expect(texts.first).to_have_text("no 3-1 سلام 👩‍💻!!!")
    page.get_by_text("Follow this prompt").first.click()
    expect(page.locator(".group > header b")).to_have_text(
        [f"mean {n}" for n in (0.75, 1, 0, 0.25, 0.5)]
    )
    page.go_back()
    expect(page.locator(".group")).to_have_count(12)
    page.get_by_text("Show more (3 left)").click()
    expect(page.locator(".group")).to_have_count(15)
    page.get_by_label("Search").press_sequentially("NO 2-")
    expect(page.locator("p[role=status]")).to_have_text("The search finds 2 prompts.")
    expect(texts).to_have_count(4)


def test_tokens_are_coloured_by_a_field(visit, run):
    page = visit(run)
    page.get_by_label("Prompts").select_option("NaN first")
    page.get_by_label("Colour tokens by").select_option("log_probs")
    page.locator(".rollout:has(.fault)").scroll_into_view_if_needed()
    spans = page.locator(".rollout:has(.fault) .text span")
    expect(spans.nth(3)).to_have_attribute("title", "log_probs[3] = -1")
    colours = spans.evaluate_all("spans => spans.map(span => span.style.background)")
    assert colours[1].startswith("rgba(255, 0, 160")
    strengths = [float(colour.split()[-1][:-1]) for colour in colours[2:]]
    assert strengths == sorted(strengths) and strengths[0] < 0.1 < 0.5 < strengths[-1]


@pytest.mark.parametrize("width", [360, 800])
def test_nothing_is_wider_than_a_narrow_window(visit, run, width):
    page = visit(run, width)
    for summary in page.locator("summary").all():
        summary.click()
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_stored_text_stays_text(visit, store, path):
    chat = [
        {
            "role": HOSTILE,
            "content": [{"type": "image_url", "image_url": {"url": "http://localhost/x"}}, HOSTILE],
        }
    ]
    for n in range(3):
        text = f"{HOSTILE}{n % 2}"
        fields = {HOSTILE: text, "__proto__": {HOSTILE: text * 9}, "chat": chat, "reward": n}
        store.kv_put(f"{HOSTILE}{n}", HOSTILE, fields, {"step": text, f"{HOSTILE}n": n})
    page = visit(report(path))
    for summary in page.locator("summary").all():
        summary.click()
    expect(page.locator("nav a")).to_have_text(HOSTILE)
    expect(page.locator(".turn")).to_have_text(f"{HOSTILE}http://localhost/x{HOSTILE}")
    expect(page.locator("main img, main script")).to_have_count(0)


def test_a_partition_that_is_no_run(visit, store, path):
    texts = [f"review {n} " + "word " * n for n in range(60)]
    store.kv_put("k", "other", {"x": 1})
    store.kv_batch_put(
        list(map(str, range(60))), "reviews", {"text": texts, "label": list("ab" * 30)}
    )
    page = visit(report(path))
    page.get_by_role("link", name="reviews").click()
    expect(page.locator("figcaption b")).to_have_text(["label", "len(text)"])
    expect(page.locator(".rollout")).to_have_count(48)
    page.get_by_label("Search").fill("review 57")
    expect(page.locator(".rollout .facts")).to_have_text(["label b"])
