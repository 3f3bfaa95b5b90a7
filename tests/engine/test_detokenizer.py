import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.checkpoints import Checkpoint, Tokenizer
from headway.engine.detokenizer import Detokenizer
from tests.tiny import NUM_TOKENS, START_OF_TURN, write_checkpoint

# Few and overlapping, so that stop strings often appear, nearly appear and nest.
FRAGMENTS = st.sampled_from([" the", "the", "t", "he", "e", " ", "日本語", "本", "🌊"])
TEXTS = st.lists(FRAGMENTS, max_size=12).map("".join)
STOPS = st.lists(st.lists(FRAGMENTS, min_size=1, max_size=3).map("".join), min_size=1, max_size=4)


@pytest.fixture(scope="module", params=["bytelevel", "sentencepiece"])
def tokenizer(request, tmp_path_factory) -> Tokenizer:
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), tokenizer=request.param)
    return Checkpoint.open(folder).tokenizer


def new_reply(tokenizer: Tokenizer, *stop: str, continues_text: bool = False) -> Detokenizer:
    return Detokenizer(tokenizer, stop, continues_text=continues_text)


def feed(reply: Detokenizer, tokenizer: Tokenizer, text: str) -> list[str]:
    return [reply.add(token) for token in tokenizer.encode(text, add_special_tokens=False)]


def cut_at_first_stop(text: str, stops: list[str]) -> tuple[str, bool]:
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ending, key=len)
            return text[: end - len(stop)], stop
    return text, None


@given(tokens=st.lists(st.integers(0, NUM_TOKENS + 15), max_size=40))
def test_the_pieces_of_any_tokens_join_up_to_the_whole(tokenizer, tokens):
    reply = new_reply(tokenizer)
    streamed = "".join(map(reply.add, tokens)) + reply.flush()
    assert streamed == tokenizer.decode(t for t in tokens if t not in tokenizer.special_tokens)


@given(text=TEXTS, stops=STOPS)
def test_a_reply_ends_before_the_first_stop_string(tokenizer, text, stops):
    whole = tokenizer.decode(tokenizer.encode(text, add_special_tokens=False))
    reply = new_reply(tokenizer, *stops)

    streamed = "".join(feed(reply, tokenizer, text)) + reply.flush()

    assert (streamed, reply.stopped) == cut_at_first_stop(whole, stops)


@given(text=TEXTS, stops=STOPS)
def test_only_the_possible_start_of_a_stop_string_is_held(tokenizer, text, stops):
    reply = new_reply(tokenizer, *stops)
    feed(reply, tokenizer, text)
    held = reply.flush()
    assert any(stop.startswith(held) for stop in stops)


def test_a_character_split_over_tokens_comes_out_whole(tokenizer):
    assert feed(new_reply(tokenizer), tokenizer, "🌊")[-4:] == ["", "", "", "🌊"]


def test_an_unfinished_character_ends_as_a_replacement(tokenizer):
    reply = new_reply(tokenizer)
    tokens = tokenizer.encode("🌊", add_special_tokens=False)
    assert "".join(map(reply.add, tokens[:-1])) == ""
    assert reply.flush() == "\N{REPLACEMENT CHARACTER}"


def test_a_stop_string_is_found_inside_a_token(tokenizer):
    (token,) = tokenizer.encode(" the", add_special_tokens=False)
    reply = new_reply(tokenizer, "h", continues_text=True)
    assert (reply.add(token), reply.stopped) == (" t", "h")
    assert reply.add(token) + reply.flush() == ""


def test_text_held_for_a_stop_string_is_not_lost_at_the_end(tokenizer):
    reply = new_reply(tokenizer, "tide!")
    assert "".join(feed(reply, tokenizer, "The tide")) == "The "
    assert (reply.flush(), reply.flush(), reply.stopped) == ("tide", "", None)


def test_special_tokens_add_no_text(tokenizer):
    assert new_reply(tokenizer).add(START_OF_TURN) == ""


def test_a_continuation_keeps_the_space_that_a_chat_reply_may_drop(tokenizer):
    (token,) = tokenizer.encode(" the", add_special_tokens=False)
    assert new_reply(tokenizer, continues_text=True).add(token) == " the"

    chat = new_reply(tokenizer)
    assert chat.add(token) == ("the" if tokenizer.strips_leading_space else " the")
    assert chat.add(token) == " the"
