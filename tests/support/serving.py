"""A real server process, and a plain client of its Realtime API."""

import base64
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time

import httpx
import kit
import numpy as np
import openai
import PIL.Image
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

PATIENCE = 60  # only a test that fails waits this long
KEY = "test-key"
LISTENING = {"config": {"force_listen_count": 10**6, "generate_audio": False}}


class Server:
    """Starts `omni-cpp serve`. Only the first use of `url` waits, so several start at once."""

    def __init__(self, model, *flags, key=KEY):
        self.key = key
        self._url = None
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-m", "omni_cpp", "serve", "-m", model, "--json", "--port", 0]
        command += ["--device", "cpu", "--threads", 1, "--precision", "exact", *flags]
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"OMNI_CPP_API_KEY": key or ""},
        )
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        print(self.log)  # shown if the test has failed
        self._log.close()

    @property
    def url(self):
        if self._url is None:
            line = self.process.stdout.readline()
            assert line, self.log
            self._url = json.loads(line)["url"]
        return self._url

    @property
    def log(self):
        with open(self._log.name, errors="replace") as file:
            return file.read()

    def request(self, method, path, headers=(), **options):
        headers = self.headers | dict(headers)
        options = {"timeout": PATIENCE, "trust_env": False, "verify": False} | options
        return httpx.request(method, self.url + path, headers=headers, **options)

    def openai(self, key=None):
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key or self.key or "none",
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.request("GET", "/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def wait_for(self, name, value, **labels):
        eventually(lambda: self.metric(name, **labels) == value)

    @contextlib.contextmanager
    def socket(self, path="/v1/realtime?mode=audio", **options):
        options = {"additional_headers": self.headers, "max_size": None} | options
        url = self.url.replace("http", "ws", 1) + path
        with connect(url, proxy=None, open_timeout=PATIENCE, close_timeout=1, **options) as opened:
            yield Socket(opened)

    @contextlib.contextmanager
    def call(self, payload=LISTENING, mode="audio", **options):
        with self.socket(f"/v1/realtime?mode={mode}", **options) as socket:
            socket.expect("session.queue_done")
            socket.begin(payload)
            yield socket


class Socket:
    def __init__(self, connection):
        self.connection = connection
        self.id = None

    def send(self, kind, **fields):
        self.connection.send(json.dumps({"type": kind, **fields}))

    def receive(self):
        return json.loads(self.connection.recv(PATIENCE))

    def expect(self, kind):
        event = self.receive()
        while event["type"] == "session.queue_update" != kind:
            event = self.receive()
        assert event["type"] == kind, event
        return event

    def begin(self, payload=LISTENING):
        self.send("session.init", payload=payload)
        created = self.expect("session.created")
        self.id = created["session_id"]
        return created

    def say(self, index, **fields):
        self.send(
            "input.append", input={"audio": encode(speech(index)), "input_id": index} | fields
        )

    def hear(self, count):
        """The deltas of seconds 0 to count - 1, which have been sent."""
        self.say(count, force_listen=True)
        deltas = []
        while (delta := self.expect("response.output.delta"))["input_id"] != count:
            assert delta["session_id"] == self.id
            deltas.append(delta)
        return deltas

    def is_answered(self):
        self.say(0, force_listen=True)
        return self.expect("response.output.delta")["kind"] == "listen"

    def ending(self):
        """The last event, and the close code."""
        event = None
        try:
            while True:
                event = self.receive()
        except ConnectionClosed as closed:
            return event, closed.rcvd and closed.rcvd.code

    def drop(self):
        """Without a word, as when a network fails."""
        self.connection.socket.shutdown(2)


def eventually(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


def encode(data):
    return base64.b64encode(bytes(data)).decode()


def decode_samples(text):
    return np.frombuffer(base64.b64decode(text), "<f4")


def speech(index):
    return np.roll(kit.samples("talk.wav"), -16000 * index)[:16000].tobytes()


def jpeg(name="frame0.png"):
    file = io.BytesIO()
    PIL.Image.open(kit.MEDIA / name).convert("RGB").save(file, "JPEG")
    return file.getvalue()


def part(kind, content):
    """Of a message of OpenAI's API, from a file's bytes or its name."""
    data = encode(content if isinstance(content, bytes) else (kit.MEDIA / content).read_bytes())
    if kind == "audio":
        return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
    return {"type": f"{kind}_url", f"{kind}_url": {"url": f"data:{kind}/any;base64,{data}"}}


def user(*parts):
    content = [{"type": "text", "text": each} if isinstance(each, str) else each for each in parts]
    return {"role": "user", "content": content}


def complete(client, *messages, min_tokens=8, extra=(), **options):
    options = {"model": "any", "seed": 1, "max_tokens": 8} | options
    extra = {"min_tokens": min_tokens, **dict(extra)}
    return client.chat.completions.create(messages=list(messages), extra_body=extra, **options)
