"""The page in Chromium, with a fake microphone and camera. `.ci/full.d/page` runs this.

Screenshots go to the folder that OMNI_CPP_SCREENSHOTS names, if any.
"""

import json
import os
import shutil
from itertools import pairwise

import kit
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from serving import KEY, PATIENCE, decode_samples

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
    f"--use-file-for-fake-audio-capture={kit.MEDIA / 'talk.wav'}",
]
PHONE = {"width": 390, "height": 760}
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
# Notes when each piece of speech is due, and what the microphone was asked for.
SPY = """
window.pieces = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when) {
  pieces.push({ when, duration: this.buffer.duration, now: this.context.currentTime });
  return start.call(this, when);
};
const ask = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
window.tracks = [];
navigator.mediaDevices.getUserMedia = async (wanted) => {
  const stream = await ask(wanted);
  tracks.push(...stream.getTracks());
  return stream;
};
"""

expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "install Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def page(browser, server):
    with browser.new_context(viewport=PHONE, color_scheme="dark") as context:
        page, faults, urls = context.new_page(), [], []
        page.set_default_timeout(1000 * PATIENCE)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        page.add_init_script(SPY)
        page.goto(server.url)
        page.get_by_label("API key").fill(KEY)  # the page asks for it by itself
        page.get_by_role("button", name="Done").click()
        expect(page.locator("#voice option")).to_have_count(2)
        yield page
        assert faults == [] and all(url.startswith((server.url, "data:")) for url in urls)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def photograph(page, name):
    if folder := os.environ.get("OMNI_CPP_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


def until(page, condition):
    for _ in range(10 * PATIENCE):
        if condition():
            return
        page.wait_for_timeout(100)
    pytest.fail("it did not happen")


def test_a_video_call(page, server):
    sent, received = [], []

    def watch(socket):
        socket.on("framesent", lambda text: sent.append(json.loads(text)))
        socket.on("framereceived", lambda text: received.append(json.loads(text)))

    page.on("websocket", watch)
    state = page.locator("#state")
    photograph(page, "idle")
    page.get_by_label("Settings").click()
    page.locator("#voice").select_option("ada")
    photograph(page, "settings")
    page.get_by_role("button", name="Done").click()
    page.get_by_role("button", name="Camera").click()
    expect(page.locator("#preview")).to_be_visible()
    page.get_by_role("button", name="Start").click()
    expect(state).to_have_text("Listening")
    expect(state).to_have_text("Speaking")
    until(page, lambda: page.evaluate("pieces.length") >= 4)
    expect(page.locator("#latency")).to_contain_text("ms")
    photograph(page, "video")

    assert sent[0]["payload"]["voice"] == {"name": "ada"}
    seconds = [decode_samples(message["input"]["audio"]) for message in sent[1:]]
    assert {len(second) for second in seconds} == {16000} and np.abs(seconds).max() > 0.01
    assert any(event.get("metrics", {}).get("vision_tokens") for event in received)
    assert page.evaluate("tracks.find(t => t.kind == 'audio').getSettings().echoCancellation")
    words = next(event["text"] for event in received if event.get("text"))
    assert words in page.locator("#captions").text_content()
    # A piece that came in time starts on the sample where the one before it ends.
    pieces = page.evaluate("pieces")
    for before, piece in pairwise(pieces):
        end = before["when"] + before["duration"]
        assert piece["now"] >= end - 0.02 or piece["when"] == pytest.approx(end, abs=1e-6)

    page.get_by_role("button", name="Interrupt").click()
    until(page, lambda: any(message["input"]["force_listen"] for message in sent[1:]))
    told = next(m["input"]["input_id"] for m in sent[1:] if m["input"]["force_listen"])
    until(page, lambda: any(event.get("input_id") == told for event in received))
    assert {event["kind"] for event in received if event.get("input_id") == told} == {"listen"}

    page.get_by_role("button", name="Mute").click()
    until(page, lambda: not decode_samples(sent[-1]["input"]["audio"]).any())
    page.get_by_role("button", name="End").click()
    expect(state).to_have_text("Ready")
    assert page.evaluate("tracks.every(track => track.readyState == 'ended')")
    server.wait_for("omni_calls", 0)


def test_a_call_with_the_screen_and_a_recorded_voice(page):
    page.locator("#recording").set_input_files(kit.MEDIA / "voice.wav")
    page.get_by_role("button", name="Start").click()
    expect(page.locator("#latency")).to_be_visible()
    photograph(page, "listening")
    page.set_viewport_size({"width": 1100, "height": 700})
    page.emulate_media(color_scheme="light")
    expect(page.locator("#state")).to_have_text("Speaking")
    photograph(page, "voice")
    page.get_by_role("button", name="Screen").click()
    expect(page.locator("#preview")).to_be_visible()


def test_what_a_server_says_stays_text(page):
    def pretend(socket):
        socket.send(json.dumps({"type": "session.created"}))
        socket.send(json.dumps({"type": "response.output.delta", "kind": "text", "text": MARKUP}))
        socket.send(json.dumps({"type": "error", "error": {"message": MARKUP}}))

    page.route_web_socket("**/v1/realtime*", pretend)
    page.reload()
    page.get_by_role("button", name="Start").click()
    expect(page.locator("#notice")).to_have_text(MARKUP)
    expect(page.locator("#captions")).to_have_text(MARKUP)


def test_a_cut_answer_and_a_cut_turn_say_so(page):
    def pretend(socket):
        socket.send(json.dumps({"type": "session.created"}))
        for delta in ({"kind": "text", "text": "Well"}, {"kind": "listen", "reason": "length"}):
            socket.send(json.dumps({"type": "response.output.delta"} | delta))

    def with_a_limit(route):
        limits = {"max_tokens": 8, "min_tokens": 8}
        route.continue_(post_data=json.dumps(route.request.post_data_json | limits))

    page.route_web_socket("**/v1/realtime*", pretend)
    page.route("**/v1/chat/completions", with_a_limit)
    page.reload()
    page.get_by_role("button", name="Start").click()
    expect(page.locator("#captions")).to_have_text("Well Cut at the token limit.")
    page.get_by_role("button", name="End").click()
    page.get_by_role("tab", name="Chat").click()
    page.get_by_label("Message").fill("Hello")
    page.get_by_label("Send").click()
    expect(page.locator(".assistant .cut")).to_have_text("The answer was cut at the token limit.")
    photograph(page, "cut")


def test_a_chat_with_attachments(page):
    page.get_by_role("tab", name="Chat").click()
    files = [kit.MEDIA / name for name in ("large.png", "question.wav", "clip.mp4")]
    page.locator("#files").set_input_files(files)
    photograph(page, "attachments")
    page.get_by_label("Message").fill(MARKUP)
    page.get_by_label("Message").press("Enter")
    expect(page.locator(".assistant small").first).to_contain_text("First word")
    expect(page.locator(".user")).to_contain_text(MARKUP)
    expect(page.locator("#messages img")).to_have_count(1)
    photograph(page, "chat")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#send")).to_have_attribute("aria-label", "Send")

    # A message that is refused goes back, with the reason.
    page.locator("#files").set_input_files(
        {"name": "x.png", "mimeType": "image/png", "buffer": b"x"}
    )
    page.get_by_label("Message").fill("What is this?")
    page.get_by_label("Send").click()
    expect(page.locator("#notice")).to_contain_text("not a picture")
    expect(page.get_by_label("Message")).to_have_value("What is this?")
    page.get_by_label("Remove x.png").click()
    page.get_by_label("Speak").check()
    page.get_by_label("Send").click()
    until(page, lambda: page.evaluate("pieces.length") > 0)
