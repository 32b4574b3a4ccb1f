"""The page at /, in headless Chromium, against real servers."""

import json
import re
import shutil

import pytest
from endless import endless_toy
from pictures import QUESTION, image_part, noise, saved
from playwright.sync_api import expect, sync_playwright
from served import PATIENCE_SECONDS, STORY, SUM, Server, message, parse_events, user, wait_until

CHAT = "**/v1/chat/completions"
DRAFTING = ("--drafts", 4, "--confidence", 0)
PHONE = {"width": 360, "height": 700}
HAND_OVER = """([way, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
  const Kind = way === "drop" ? DragEvent : ClipboardEvent;
  dispatchEvent(new Kind(way, { dataTransfer: data, clipboardData: data }));
}"""

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")  # else Playwright's own
    with sync_playwright() as playwright:
        # The browser can look up no name, so it reaches nothing but the test's server.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[rules, "--no-proxy-server"])


@pytest.fixture
def visit(browser):
    """Opens a server's page. A script's error, a breach of the policy or a request to elsewhere fails the test."""
    faults = []
    pages = []

    def open_page(server, **options):
        page = browser.new_page(**options)
        pages.append(page)
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(server.url + "/") or faults.append(request.url))
        page.goto(server.url)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults


@pytest.fixture(scope="module")
def endless_model(tmp_path_factory):
    return endless_toy(tmp_path_factory.mktemp("page"))


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def ask(page, text):
    """Returns the reply's element, once it has ended."""
    reply = page.locator(".reply").nth(page.locator(".reply").count())
    send(page, text)
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def change_requests(page, **fields):
    page.route(CHAT, lambda route: route.continue_(post_data=json.dumps({**route.request.post_data_json, **fields})))


def make_it_say(page, text):
    """The server's grammar forces the answer, so that it still streams as a model's would."""
    change_requests(page, choices=[text], enable_thinking=False)
    return answer(ask(page, STORY))


def answer(reply):
    return reply.locator(".answer").first


def fact(reply, name):
    return reply.locator(f".facts .{name} b").inner_text()


def replay(reply):
    reply.get_by_role("button", name="Replay without drafts").click()
    return reply.locator(".replay > summary")


def test_its_files_come_with_a_strict_policy(server):
    connection = server.send("/")
    response = connection.getresponse()
    policy = dict(rule.split(" ", 1) for rule in response.getheader("Content-Security-Policy").split("; "))
    assert response.getheader("Content-Type") == "text/html; charset=utf-8"
    connection.close()
    assert policy.pop("require-trusted-types-for") == "'script'"
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert policy.pop("img-src") == "'self' data:"
    assert set(policy.values()) == {"'self'", "'none'"}
    for path in ("/page/nothing.js", "/page/../page/main.js", "/page/"):
        assert server.fetch(path)[0] == 404


def test_a_chat_is_what_the_api_gives_for_its_settings_and_seed(visit, server):
    page = visit(server)
    expect(page.get_by_label("Top k")).to_have_attribute("placeholder", "20")
    seed = 2**63 - 25  # more bits than a JavaScript number has
    page.get_by_label("Seed").fill(str(seed))
    page.get_by_label("Temperature").fill("1.5")
    page.get_by_label("Top k").fill("5")
    page.get_by_label("System prompt").fill("Be kind.")
    messages = [{"role": "system", "content": "Be kind."}]
    for text in (STORY, "Tell me a story."):
        reply = ask(page, text)
        expected = server.chat([*messages, user(text)], seed=seed, temperature=1.5, top_k=5, max_tokens=None)
        messages += [user(text), message(expected)]
        assert fact(reply, "seed") == str(seed)
        assert fact(reply, "fingerprint") == expected["tensorfold"]["token_sha"]
        assert re.fullmatch(r"[\d,.]+ tok/s", fact(reply, "rate"))
        expect(answer(reply)).to_have_text(message(expected)["content"])

    reasoning = reply.locator(".reasoning .markdown").first
    expect(reasoning).to_be_hidden()
    reply.get_by_text("Reasoning").first.click()
    expect(reasoning).to_be_visible()
    expect(reasoning).to_have_text(message(expected)["reasoning_content"])

    page.reload()
    expect(replay(page.locator(".reply").last)).to_contain_text("Identical")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".reply")).to_have_count(0)


def test_a_replay_uses_no_drafts_and_is_really_compared(visit, server):
    page = visit(server)
    reply = ask(page, STORY)
    page.get_by_label("Temperature").fill("0.1")  # too late to matter
    drafted = server.metric("lockstep_drafted_tokens_total")
    verdict = replay(reply)
    expect(verdict).to_contain_text("Identical without drafts")
    expect(verdict).to_contain_text(fact(reply, "fingerprint"))
    assert server.metric("lockstep_drafted_tokens_total") == drafted

    change_requests(page, max_tokens=7)
    expect(replay(reply)).to_contain_text("Different from token 8 on")


@pytest.mark.parametrize("prompt", [STORY, "Write a function that adds 7."])
def test_it_colours_the_text_of_accepted_drafts(visit, server, prompt):
    page = visit(server)
    page.get_by_label("Temperature").fill("0")
    chunks = []

    def overhear(route):
        response = route.fetch()
        chunks.extend(event["choices"][0] for event in parse_events(response.text()))
        route.fulfill(response=response)

    page.route(CHAT, overhear)
    reply = ask(page, prompt)
    marked = [(letter, chunk.get("from_draft")) for chunk in chunks for letter in chunk["delta"].get("content", "")]
    if prompt != STORY:
        marked = marked[len("```python\n") : -len("\n```")]
    drafts = answer(reply).locator(".draft")
    assert "".join(drafts.all_text_contents()) == "".join(letter for letter, mark in marked if mark) != ""

    expect(drafts.first).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    page.get_by_label("Colour drafts").check()
    expect(drafts.first).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")


MARKDOWN = """# Title

Some **bold *and* more**, `a < b && c`, ~~gone~~ and \\*stars\\*.

1. one
   - inner
2. two

> quoted
> twice

| left | right |
|---|--:|
| a | 1 |

```make
all:
\techo "<b>" &amp;
```

[a link](https://example.com/?a=1&b=2) and https://example.org/?c=3&d=4"""


def test_markdown(visit, server):
    text = make_it_say(visit(server), MARKDOWN)
    for selector, expected in {
        "h3": ["Title"],
        "strong > em": ["and"],
        "p > code": ["a < b && c"],
        "del": ["gone"],
        "ol > li > ul > li": ["inner"],
        "blockquote": ["quotedtwice"],
        "td.right": ["1"],
        "pre": ['all:\n\techo "<b>" &amp;'],
    }.items():
        assert text.locator(selector).all_text_contents() == expected
    expect(text).to_contain_text("and *stars*.")
    links = [link.get_attribute("href") for link in text.locator("a").all()]
    assert links == ["https://example.com/?a=1&b=2", "https://example.org/?c=3&d=4"]


def test_colours_follow_the_source_through_markup(visit, server):
    # Each word is also in the markup before it. The capitals came from drafts.
    text = "1. 1 [x](http://a.a/A)A\n2. **b**B\n\n> c\n> C\n\n```D\nD\nd\n```\n\n|e|E|\n|-|-|\n|-|F|"
    drafted = [[found.start(), found.end()] for found in re.finditer(r"(?<=\))A|[BCEF]|(?<=\n)D", text)]
    script = """async (part) => {
        const view = new (await import("./page/markdown.js")).MarkdownView();
        view.show(part);
        return [...view.node.querySelectorAll(".draft")].map((span) => span.textContent).join("");
    }"""
    assert visit(server).evaluate(script, {"text": text, "drafted": drafted}) == "ABCDEF"


def test_a_text_that_grows_looks_as_it_would_whole(visit, server):
    script = """async (whole) => {
        const { MarkdownView } = await import("./page/markdown.js");
        const growing = new MarkdownView();
        return Array.from(whole, (_, i) => whole.slice(0, i + 1)).filter((text) => {
            const fresh = new MarkdownView();
            for (const view of [growing, fresh]) view.show({ text, drafted: [] });
            return !growing.node.isEqualNode(fresh.node) || fresh.node.querySelector(".plain");
        });
    }"""
    text = f"[later] and\n\n{MARKDOWN}\n\n- [x] done\n\n---\n\n    code\n\n[later]: https://example.com/long"
    assert visit(server).evaluate(script, text) == []


def test_without_the_lexer_a_reply_is_plain_text(visit, server):
    page = visit(server)
    page.evaluate("delete globalThis.marked")
    assert make_it_say(page, "**a** <b>").text_content() == "**a** <b>"


def test_no_text_becomes_html(visit, server):
    lines = [
        "<script>alert(1)</script>",
        "<img src=x onerror=alert(2)> <b>plain</b> &lt;i&gt;",
        "![picture](https://example.com/a.png)",
        '<a href="javascript:alert(3)">anchor</a> <!-- comment -->',
    ]
    links = "[one](javascript:alert(4)) [two](JaVaScRiPt:alert(5)) [three](data:,x) <javascript:alert(6)> [4](/x)"
    page = visit(server)
    text = make_it_say(page, "\n\n".join([*lines, links]))
    assert text.locator("p").all_text_contents() == [*lines, "one two three javascript:alert(6) 4"]
    assert text.locator(":not(div, p, span)").count() == 0

    ask(page, lines[1])
    assert page.locator(".user").last.text_content() == lines[1]
    assert page.locator(".user *").count() == 0
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>x</b>'")


def test_stopping_the_live_view_and_a_lost_server(visit, endless_model):
    with Server(*DRAFTING, "--parallel", 2, "--drain-seconds", 0, model=endless_model) as server:
        page = visit(server)
        expect(page.locator("#plot-lanes b")).to_have_text("0 of 2")
        send(page, STORY)
        reply = page.locator(".reply").first
        expect(answer(reply)).to_contain_text("Once")
        page.get_by_role("button", name="Stop").click()
        expect(reply).to_contain_text("Stopped.")
        wait_until(lambda: server.health()["running"] == 0)
        verdict = replay(reply)
        expect(verdict).to_contain_text("Identical")
        expect(verdict).to_contain_text(fact(reply, "fingerprint"))

        page.get_by_role("button", name="New chat").click()
        send(page, STORY)
        expect(page.locator("#plot-lanes b")).to_have_text("1 of 2")
        for plot in ("rate", "acceptance", "cache", "memory"):
            expect(page.locator(f"#plot-{plot} b")).to_have_text(re.compile(r"^[1-9]"))
            expect(page.locator(f"#plot-{plot} .line")).to_have_attribute("d", re.compile(r"^M[\d. MLH]+$"))
        expect(answer(reply)).to_contain_text("Once")

    expect(reply.get_by_role("alert")).to_contain_text(re.compile("connection broke|server is stopping"))
    expect(answer(reply)).to_contain_text("Once")
    expect(page.locator("#problem")).to_contain_text("cannot be reached")


def test_a_refused_message_is_given_back(visit, server):
    page = visit(server)
    long_text = "word " * 3000
    send(page, long_text)
    expect(page.locator("#refusal")).to_contain_text("prompt is too long")
    expect(page.get_by_label("Message", exact=True)).to_have_value(long_text)
    expect(page.locator(".reply")).to_have_count(0)

    page.get_by_label("Top p").fill("2")
    send(page, SUM)
    expect(page.get_by_label("Top p")).to_be_focused()
    page.get_by_label("Top p").fill("")
    page.get_by_label("Max tokens").fill("3")
    expect(ask(page, SUM)).to_contain_text("Cut at the token limit.")
    expect(page.locator("#refusal")).to_be_hidden()


def test_it_asks_for_the_key(visit):
    with Server("--context", 512, "--api-key", "sésame") as server:
        assert server.fetch("/page/state")[0] == 401
        page = visit(server)
        key = page.get_by_label("API key", exact=True)
        expect(key).to_be_focused()
        key.fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("That is not this server's key.")).to_be_visible()
        page.keyboard.press("Escape")
        page.get_by_role("button", name="Enter the key").click()
        key.fill("sésame")
        page.keyboard.press("Enter")
        expect(key).to_be_hidden()
        page.get_by_label("Temperature").fill("0")
        expect(answer(ask(page, SUM))).to_have_text("12 + 7 = 19")

        page.reload()
        expect(page.locator("#model")).to_contain_text("flash-next")
        expect(key).to_be_hidden()


def test_by_keyboard_alone(visit, endless_model):
    with Server(*DRAFTING, model=endless_model) as server:
        page = visit(server)
        expect(page.get_by_label("Message", exact=True)).to_be_focused()
        page.keyboard.type("Tell me")
        page.keyboard.press("Shift+Enter")
        page.keyboard.type("a story.\n")
        reply = page.locator(".reply")
        expect(answer(reply)).not_to_be_empty()
        page.keyboard.press("Escape")
        expect(reply).to_contain_text("Stopped.")
        assert page.locator(".user").text_content() == "Tell me\na story."
        page.keyboard.press("Shift+Tab")
        page.keyboard.press("Enter")
        expect(reply.locator(".replay > summary")).to_contain_text("Identical")
        expect(reply.get_by_role("button", name="Replay without drafts")).to_be_focused()


def test_on_a_phone_in_light_and_dark(visit, server):
    page = visit(server, viewport=PHONE, color_scheme="dark")
    make_it_say(page, f"{'w' * 80}\n\n```\n{'wide ' * 30}\n```")
    assert page.evaluate("[document.documentElement, scroller].every((node) => node.scrollWidth <= node.clientWidth)")
    views = {"Live": "#plot-memory", "Sampling": "#sampling", "Chat": "#composer"}
    for name, shown in views.items():
        page.get_by_role("button", name=name, exact=True).click()
        assert [selector for selector in views.values() if page.locator(selector).is_visible()] == [shown]

    def brightness():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert brightness() < 50
    page.emulate_media(color_scheme="light")
    assert brightness() > 200


@pytest.mark.parametrize("way", ["paste", "drop", "choose"])
def test_an_image_goes_with_a_message(visit, seeing, way):
    page = visit(seeing)
    expect(page.get_by_role("button", name="Add image")).to_be_visible()
    file = saved(noise(96, 64))
    for count in (1, 2):
        if way == "choose":
            page.locator("#chooser").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": file})
        else:
            page.evaluate(HAND_OVER, [way, list(file)])
        expect(page.locator("#tray img")).to_have_count(count)
    page.get_by_label("Remove image 1").click()
    with page.expect_response(CHAT) as answer:
        page.get_by_label("Max tokens").fill("5")
        send(page, QUESTION["text"])
    assert answer.value.status == 200
    assert answer.value.request.post_data_json["messages"] == [user([image_part(file), QUESTION])]
    expect(page.locator("#tray img")).to_have_count(0)
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.reload()
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 96)


def test_a_model_without_a_tower_takes_no_image(visit, server):
    page = visit(server)
    page.evaluate(HAND_OVER, ["drop", [0]])
    expect(page.locator("#refusal")).to_have_text("This model does not see images.")
