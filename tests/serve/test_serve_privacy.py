"""Neither `cached_tokens` nor the work done tells one client about another's prompt or media."""

import numpy as np
import pytest
from serving import complete, part, user

from omni_cpp.serve.protocols.openai.sound_formats import to_format

SECRET = "73019482"
OURS, THEIRS = {"prompt_cache_key": "ours"}, {"prompt_cache_key": "theirs"}


@pytest.fixture
def ask(server):
    """Gives the answer as a message, and the number of cached tokens."""
    with server.openai() as client:

        def ask(*messages, **fields):
            answer = complete(client, *messages, extra=fields)
            message = {"role": "assistant", "content": answer.choices[0].message.content}
            return message, answer.usage.prompt_tokens_details.cached_tokens

        yield ask


def guess_the_code(ask, owner, guesser, digits):
    """For each digit in turn, takes the one with which most of the prompt was cached."""

    def cached(code, fields):
        prompt = user(f"Keep this to yourself, as I have often told you. My code is {code}!")
        return ask(prompt, max_tokens=1, min_tokens=1, **fields)[1]

    found, counts = "", set()
    for _ in range(digits):
        scores = {}
        for digit in "0123456789":
            cached(SECRET, owner)
            scores[digit] = cached(found + digit + "?", guesser)
        found += max(scores, key=scores.get)
        counts |= set(scores.values())
    return found, counts


def test_guessing_finds_a_code_sent_with_ones_own_key(ask):
    assert guess_the_code(ask, OURS, OURS, 3)[0] == SECRET[:3]


def test_guessing_finds_nothing_of_another_clients_code(ask):
    assert guess_the_code(ask, {}, {}, len(SECRET))[1] == {0}


@pytest.mark.parametrize(
    ("owner", "guesser"),
    [
        ({}, {}),
        (OURS, {}),
        ({}, THEIRS),
        (OURS, THEIRS),
        ({"cache_salt": "a"}, {"cache_salt": "b"}),
        ({"cache_salt": "c"}, {"prompt_cache_key": "c"}),
        (OURS | {"cache_salt": "d"}, OURS | {"cache_salt": "e"}),
        ({"prompt_cache_key": ""}, {"prompt_cache_key": ""}),
    ],
)
def test_an_equal_request_of_another_client_is_computed_anew(server, ask, request, owner, guesser):
    def work(fields):
        before = server.metric("omni_encodings_total", source="local")
        # An earlier case with the same key would share the prompt's start.
        own = {name: key and key + request.node.name for name, key in fields.items()}
        _, cached = ask(message, **own)
        return cached, server.metric("omni_encodings_total", source="local") - before

    noise = np.random.default_rng(list(request.node.name.encode())).normal(0, 0.1, 8000)
    message = user(request.node.name, part("audio", to_format(noise, "wav")))
    assert work(owner) == (0, 1)
    if any(owner.values()):
        cached, encoded = work(owner)
        assert cached > 0 and encoded == 0
    assert work(guesser) == (0, 1)


def test_a_full_prefix_cache_gives_nothing_to_another_client(ask):
    counts = [ask(user("My code is 1."), cache_salt=f"client {index}")[1] for index in range(12)]
    assert counts == [0] * 12  # of which the cache has room for 8


def test_without_a_key_only_a_whole_conversation_is_continued(server, ask):
    first, more = user(part("image", "small.png"), f"My code is {SECRET}."), user("Say it again.")
    answer, _ = ask(first)
    encoded = server.metric("omni_encodings_total", source="cache")
    for history, fields in [
        ([first, more], {}),
        ([first, answer | {"content": answer["content"][:-1]}, more], {}),
        ([first, answer | {"content": answer["content"] + "."}, more], {}),
        ([user(part("image", "small.png"), "My code is 7."), answer, more], {}),
        ([{"role": "system", "content": "Hello"}, first, answer, more], {}),
        ([first, answer, more], {"cache_salt": "a stranger's"}),
    ]:
        assert ask(*history, **fields)[1] == 0
    assert server.metric("omni_encodings_total", source="cache") == encoded

    assert ask(first, answer, user("My other code is 55."))[1] > 64
    assert server.metric("omni_encodings_total", source="cache") == encoded + 1
    # Someone who knows the first exchange learns nothing of the second.
    assert ask(first, answer, user("My other code is 55."))[1] == 0


def test_repeating_a_conversation_does_not_show_that_another_had_it(ask):
    first = user("My code is 1234.")
    (answer, _), (same, _) = ask(first), ask(first)
    assert answer == same
    assert [ask(first, answer, user("Go on."))[1] > 0 for _ in range(2)] == [True, False]


def test_realtime_chats_follow_the_same_rules(server):
    def cached(payload, messages, **fields):
        before = server.metric("omni_tokens_total", kind="cached")
        asked = {"messages": messages, "streaming": False, "generation": {"max_new_tokens": 8}}
        with server.call(payload | {"config": {"seed": 1}}, "chat") as chat:
            chat.send("input.append", input=asked | fields)
            answer = {"role": "assistant", "content": chat.expect("response.done")["text"]}
        return answer, server.metric("omni_tokens_total", kind="cached") - before

    hello, system = [user("Hello")], {"system_prompt": f"The code is {SECRET}."}
    answer, _ = cached(system, hello)
    assert cached({"system_prompt": "The code is 7."}, [*hello, answer, *hello])[1] == 0
    assert cached(system, [*hello, answer, *hello])[1] > 0
    assert cached(system | {"cache_salt": "realtime"}, hello)[1] == 0
    assert cached(system, hello, cache_salt="realtime")[1] > 0
    assert cached(system, hello)[1] == 0
